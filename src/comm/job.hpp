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

#include "comm/channel.hpp"
#include "comm/notices.hpp"
#include "comm/timeline.hpp"
#include "core/forks.hpp"
#include "core/function_ref.hpp"
#include "core/log.hpp"
#include "core/settings.hpp"
#include "core/worker.hpp"

namespace repliq::detail {

class Call;

/// The ranks of a context, and the one sequence of collective calls that they make together.
class Job {
 public:
  /// The body of a call that another thread runs.
  class Errand {
   public:
    virtual void carry_out(Call& call) = 0;
    /// The job is closing. From now on it must need nothing more from this rank's threads.
    virtual void give_up() noexcept = 0;

   protected:
    ~Errand() = default;
  };

  explicit Job(MPI_Comm parent)
      : channel_(parent),
        notices_(channel_, Tag::notice),
        log_(channel_.rank(), Settings{}.log_level) {}

  const Channel& channel() const noexcept { return channel_; }
  Log& log() noexcept { return log_; }
  Trace& trace() noexcept { return trace_; }
  Timeline& timeline() noexcept { return timeline_; }
  void set_limits(std::chrono::milliseconds timeout,
                  std::chrono::milliseconds stall_warning) noexcept {
    shared_timeout_ = timeout_ = timeout;
    stall_warning_ = stall_warning;
  }
  std::chrono::milliseconds stall_warning() const noexcept { return stall_warning_; }
  std::chrono::milliseconds timeout() const noexcept { return shared_timeout_; }
  bool failed() const noexcept { return failed_; }

  void set_interrupt(std::function<bool()> interrupt) { interrupt_ = std::move(interrupt); }
  /// Whether the application wants this thread's call to stop. Cheap enough for any loop.
  bool interrupted() const;
  /// For a call that is not collective.
  void stop_if_interrupted(std::string_view description) const;
  /// For one that is.
  FatalError fail_for_interrupt(std::string_view description);

  /// Ends the job from outside a collective call, on any thread. The other ranks hear of it from a
  /// Vigil, or else when this one is next in such a call.
  FatalError fail_later(ErrorCode code, const std::string& message);
  /// Throws after the close, and in the child of a fork, which has neither MPI nor our threads.
  void require_open(std::string_view action) const;
  void refuse_if_forked(std::string_view action) const;
  bool is_forked() const noexcept { return home_.is_forked(); }
  /// Throws the job's failure, if it has one. Any thread may call it.
  void require_sound() const;

  /// This rank has served another outside a collective call. Any thread may call it.
  void note_service() noexcept { last_service_ = std::chrono::steady_clock::now(); }

  /// Runs one collective call, whose `description` every rank must word alike. An AgreedError
  /// passes through. Anything else that escapes `body` has left the ranks out of step, and so
  /// becomes a FatalError for all of them.
  void run(std::string_view description, FunctionRef<void(Call&)> body);

  /// The same on another thread. Other calls are refused until join, which returns its error or
  /// null. Both arguments must last until then.
  void start(std::string_view description, Errand& errand);
  std::exception_ptr join() noexcept;
  /// Before join: waits for the errand, which an interrupt makes fail.
  void wait_for_errand();
  void refuse_if_started(std::string_view description) const;

  /// Waits until every rank is closing, for no longer than `patience`, and then runs `last_step`.
  /// Ranks that make other calls meanwhile get an AgreedError. Says whether all went well.
  bool close(std::chrono::milliseconds patience, FunctionRef<void(Call&)> last_step) noexcept;

 private:
  friend class Call;
  friend class Deadline;
  friend class Vigil;
  using Vote = std::array<std::uint64_t, 4>;

  void run_here(std::string_view description, FunctionRef<void(Call&)> body);
  /// Ends the job, and tells the other ranks why unless they told us.
  FatalError fail(ErrorCode code, const std::string& message, bool tell_others = true);

  Channel channel_;
  Notices notices_;
  Log log_;
  std::function<bool()> interrupt_;
  Trace trace_;
  Timeline timeline_{trace_, channel_, log_};
  std::chrono::milliseconds stall_warning_ = Settings{}.stall_warning;
  std::chrono::milliseconds timeout_ = Settings{}.timeout;
  /// The same, for other threads. It does not shorten at close.
  std::atomic<std::chrono::milliseconds> shared_timeout_ = timeout_;
  std::recursive_mutex mutex_;
  struct Started {
    std::string_view description;
    Errand* errand;
    std::exception_ptr error = nullptr;
  };
  std::optional<Started> started_;
  // What every call needs, kept so that it takes nothing from the heap.
  std::vector<std::shared_ptr<const void>> buffers_;
  std::shared_ptr<Vote> vote_ = std::make_shared<Vote>();
  bool in_call_ = false;
  std::uint64_t calls_ = 0;
  std::optional<FatalError> failure_;
  /// The first failure, as soon as any thread has met it.
  mutable std::mutex cause_mutex_;
  std::optional<FatalError> cause_;
  std::atomic<bool> failed_ = false;
  /// Whether another rank reported the failure, and so has told all.
  std::atomic<bool> failed_elsewhere_ = false;
  std::atomic<std::chrono::steady_clock::time_point> last_service_{};
  /// Only while closing, when the ranks that are being served are the ones that are awaited.
  bool service_is_progress_ = false;
  std::atomic<bool> closed_ = false;
  HomeProcess home_;
  std::optional<Worker> worker_;
};

}  // namespace repliq::detail
