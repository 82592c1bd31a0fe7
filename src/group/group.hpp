#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/error.hpp>

#include "core/forks.hpp"
#include "core/function_ref.hpp"
#include "core/log.hpp"
#include "core/settings.hpp"
#include "core/thread_pool.hpp"
#include "group/timeline.hpp"
#include "net/deadline.hpp"
#include "net/mailbox.hpp"
#include "net/membership/membership.hpp"
#include "telemetry/telemetry.hpp"

namespace repliq::detail {

class Call;
struct Fabric;
class Watchdog;

/// Why a group closes.
enum class Farewell { close, regroup };
inline constexpr std::string_view closing_call = "the context's destructor";

/// A numbered set of peers, and the one sequence of collective calls that they make together.
/// Nothing that a rank has stored belongs to it, so replicas outlive its failure and its close.
class Group {
 public:
  /// The body of a call that another thread runs.
  class BackgroundCall {
   public:
    virtual void run_in(Call& call) = 0;
    /// The group is closing. From now on it must need nothing more from this rank's threads.
    virtual void give_up() noexcept = 0;

   protected:
    ~BackgroundCall() = default;
  };

  /// Those of a group's calls. Groups that share an endpoint need different ones.
  struct Tags {
    Tag steps;
    Tag notices;
  };

  Group(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<Telemetry> telemetry,
        Tags tags = {Tag::control, Tag::notice});
  ~Group();

  Endpoint& endpoint() const noexcept { return *endpoint_; }
  const Peers& peers() const noexcept { return peers_; }
  int rank() const noexcept { return peers_.rank(); }
  int ranks() const noexcept { return peers_.ranks(); }
  /// Such as "rank 3 (on gpu1)".
  std::string name_with_host(int rank) const;
  /// How payload travels between the ranks. There is none until set_fabric.
  Fabric& fabric() const noexcept { return *fabric_; }
  void set_fabric(std::unique_ptr<Fabric> fabric);
  /// There is one if the fabric has NCCL.
  Watchdog& watchdog() const noexcept { return *watchdog_; }
  /// Waits until all that the watchdog has been given is confirmed, and throws if any has failed.
  void synchronize() const;

  Log& log() noexcept { return log_; }
  Trace& trace() noexcept { return telemetry_->trace; }
  Traffic& traffic() noexcept { return telemetry_->traffic; }
  Timeline& timeline() noexcept { return timeline_; }

  /// Before any other thread uses the group.
  void set_limits(const TimeLimits& limits) noexcept { limits_ = call_limits_ = limits; }
  const TimeLimits& limits() const noexcept { return limits_; }
  std::chrono::milliseconds timeout() const noexcept { return limits_.timeout; }
  bool failed() const noexcept { return failed_ || is_superseded(); }

  /// How many collective calls have begun.
  std::uint64_t calls() const noexcept { return calls_; }
  /// Grows for as long as a thread is keeping a call's deadline. Any thread may ask.
  std::uint64_t polls() const noexcept { return polls_; }

  void set_interrupt(std::function<bool()> interrupt) { interrupt_ = std::move(interrupt); }
  /// Whether the application wants this thread's call to stop. Cheap enough for any loop.
  bool interrupted() const;
  /// Throws if so, for a call that is not collective.
  void stop_if_interrupted(std::string_view description) const;
  /// Ends the group, for a collective call that was interrupted.
  FatalError fail_for_interrupt(std::string_view description);

  /// Ends the group from outside a collective call, on any thread. The other ranks hear of it from
  /// a LivenessMonitor, or else when this one is next in such a call.
  ///
  /// In a job that outlives lost ranks, it waits for the members to agree on the error. After one
  /// that is neither a deadline nor a transport's, this rank leaves the job.
  FatalError fail_later(ErrorCode code, const std::string& message);
  /// Throws after the close, and in the child of a fork, which has neither its connections nor its
  /// threads.
  void require_open(std::string_view action) const;
  void refuse_if_forked(std::string_view action) const;
  bool is_forked() const noexcept { return home_.is_forked(); }
  /// Throws the group's failure, if it has one. Any thread may call it.
  void require_sound() const;
  /// The same, except for the loss of other ranks, which a regroup will mend.
  void require_survivor() const;
  /// Marks it as that of a newcomer alone, which has not joined its job yet.
  void set_outsider() noexcept { is_outsider_ = true; }
  bool is_outsider() const noexcept { return is_outsider_; }
  /// As Membership::confirm, in a job that outlives lost ranks.
  void require_member(bool strict, std::string_view action) const;

  /// Keeps memory that something which cannot be cancelled may still use: for a Quarantine to take,
  /// or else until the process ends. Any thread may call it.
  void abandon(std::shared_ptr<const void> memory) noexcept;
  std::vector<std::shared_ptr<const void>> take_abandoned();

  /// This rank has served another outside a collective call. Any thread may call it.
  void note_service() noexcept { last_service_ = std::chrono::steady_clock::now(); }

  /// Runs one collective call, whose `description` every rank must word alike. An AgreedError
  /// passes through. Anything else that escapes `body` has left the ranks out of step, and so
  /// becomes a FatalError for all of them.
  void run(std::string_view description, FunctionRef<void(Call&)> body);

  /// The same on another thread. Other calls are refused until join, which returns its error or
  /// null. Both arguments must last until then.
  void start(std::string_view description, BackgroundCall& body);
  std::exception_ptr join() noexcept;
  /// Before join: waits for the background call, which an interrupt makes fail.
  void wait_for_background_call();
  void refuse_if_started(std::string_view description) const;

  /// Runs a call that needs nothing more from this rank, and can only fail fatally. It is on
  /// another thread if there can be one, and later calls wait for it.
  void start_ahead(const char* description, std::function<void(Call&)> body);
  /// An interrupt makes that call fail. Only the group's failure says whether it has. Any
  /// thread may wait.
  void wait_for_call_ahead();

  /// Waits until every rank is closing, for no longer than `patience`, and then runs `last_step`.
  /// Ranks that make other calls meanwhile get an AgreedError.
  void close(Farewell farewell, std::chrono::milliseconds patience,
             FunctionRef<void(Call&)> last_step) noexcept;
  /// In a job that outlives lost ranks: whether all members have come to the close of the job.
  bool has_wound_up() const noexcept { return has_wound_up_; }
  std::optional<FatalError> failure() const;
  /// After close, once no other thread uses the group: ends its transport and its endpoint.
  void disconnect() noexcept;

 private:
  friend class Call;
  friend class RollCall;
  friend class LivenessMonitor;
  friend class Watchdog;
  /// What the ranks compare when they agree: this rank's so far, and one that is coming in.
  using Votes = std::array<std::array<std::uint64_t, 5>, 2>;

  void run_here(std::string_view description, FunctionRef<void(Call&)> body,
                bool overlaps_caller = false);
  void wait_for(const Task& task, std::string_view description);
  /// Ends the group, and tells the other ranks why unless they told us.
  FatalError fail(ErrorCode code, const std::string& message, bool tell_others = true);

  /// Whether the job has gone on to another epoch, or this process is out of it.
  bool is_superseded() const noexcept { return tenure_ != nullptr && tenure_->has_ended(); }
  FatalError settle(const FatalError& cause) const;
  FatalError note_failure(const FatalError& cause) const;
  /// Why the group must fail, if the endpoint has lost a peer that is still needed.
  std::optional<std::string> describe_loss() const;

  std::shared_ptr<Endpoint> endpoint_;
  const Tenure* const tenure_ = endpoint_->tenure();
  bool is_outsider_ = false;
  const Tags tags_;
  const Peers& peers_;
  std::shared_ptr<Telemetry> telemetry_;
  Mailbox notices_;
  Log log_;
  std::unique_ptr<Fabric> fabric_;
  std::function<bool()> interrupt_;
  bool is_closing_ = false;
  Timeline timeline_{telemetry_->trace, peers_, log_};
  TimeLimits limits_{Settings{}.timeout, Settings{}.stall_warning};
  /// Those of collective calls, which a hasty close shortens.
  TimeLimits call_limits_ = limits_;

  std::recursive_mutex mutex_;
  struct Started {
    std::string_view description;
    BackgroundCall* body;
  };
  std::optional<Started> started_;
  /// That of the last call ahead, or null if there has been none.
  std::atomic<const char*> ahead_description_ = nullptr;
  std::function<void(Call&)> ahead_body_;
  /// From the start of a call ahead until a thread waits for that or for a later call.
  std::atomic<bool> ahead_is_unawaited_ = false;
  /// From the start of a background call until its caller waits for it.
  std::atomic<bool> caller_is_busy_ = false;
  Clock::time_point next_notices_{};
  // What every call needs, kept so that it takes nothing from the heap.
  std::vector<std::shared_ptr<const void>> buffers_;
  std::shared_ptr<Votes> votes_ = std::make_shared<Votes>();
  bool in_call_ = false;
  std::uint64_t calls_ = 0;
  std::atomic<std::uint64_t> polls_ = 0;
  std::optional<FatalError> failure_;
  /// The first failure, as soon as any thread has met it.
  mutable std::mutex cause_mutex_;
  mutable std::optional<FatalError> cause_;
  mutable std::atomic<bool> failed_ = false;
  /// Under the same mutex.
  std::vector<std::shared_ptr<const void>> abandoned_;
  /// Whether another rank reported the failure, and so has told all.
  std::atomic<bool> failed_elsewhere_ = false;
  std::atomic<std::chrono::steady_clock::time_point> last_service_{};
  /// Only while closing, when the ranks that are being served are the ones that are awaited.
  bool service_is_progress_ = false;
  /// From then on a peer may leave at any moment.
  std::atomic<bool> all_are_closing_ = false;
  std::atomic<bool> closed_ = false;
  bool closed_in_order_ = false;
  bool has_wound_up_ = false;
  HomeProcess home_;
  std::unique_ptr<Watchdog> watchdog_;
  Task ahead_;
  Task background_;
};

}  // namespace repliq::detail
