#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <mpi.h>

#include <repliq/counters.hpp>
#include <repliq/device.hpp>
#include <repliq/export.hpp>
#include <repliq/memory.hpp>
#include <repliq/options.hpp>
#include <repliq/report.hpp>
#include <repliq/workspaces.hpp>

namespace repliq {

namespace detail {
struct ContextState;
struct Access;
}  // namespace detail

/// What a newcomer has passed to Context::ask_members.
struct Question {
  std::uint64_t newcomer = 0;
  std::string text;
  /// This rank's IP address, as the newcomer reaches it. A store for it can be served there.
  std::string own_host;
};

/// One rank's runtime: its devices, its memory and its links to the other ranks.
///
/// Making and destroying a context are collective. Every rank makes the collective calls of a
/// context and of its stores in the same order, one thread at a time.
class REPLIQ_API Context {
 public:
  /// Joins the ranks of the options' rendezvous address or all-gather, over TCP. Otherwise joins
  /// the mpirun job, or is one rank if no launcher started it; if MPI is not initialized yet, it
  /// then initializes it, and finalizes it when the process exits. Throws if a launcher started it
  /// as one of several that it cannot join, unless Options::alone is set.
  explicit Context(const Options& options = {});
  /// Runs on a duplicate of `communicator`, which the caller may free afterwards.
  explicit Context(MPI_Comm communicator, const Options& options = {});
  /// Closes it, in haste if an exception is unwinding.
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  /// Collective. Waits for the other ranks until the deadline, which their fetches put off, and
  /// after which the job has failed. In haste that is 5 s. Resident arrays stay readable.
  void close(bool in_haste = false) noexcept;

  int rank() const noexcept;
  int ranks() const noexcept;
  /// The machine or container that this rank runs on, numbered from 0.
  int node() const noexcept;
  int nodes() const noexcept;
  /// This rank's position among the ranks of its node.
  int local_rank() const noexcept;

  std::span<const Device> devices() const noexcept;
  /// Throws if there is no such device.
  Device device(int index) const;
  /// The calling thread's device: device 0 unless a DeviceScope is open.
  Device current_device() const;

  /// Throws once the context has closed, as does workspaces.
  MemoryManager& memory() const;
  Workspaces& workspaces() const;
  /// Collective. Returns every rank's `bytes`, of up to 2 GiB in all. It is meant for small
  /// records.
  std::vector<std::string> all_gather(std::string_view bytes);

  /// Waits until every average, sum and broadcast of working copies that this rank has queued on
  /// its GPUs is known to have succeeded on all ranks, and throws a FatalError if one has not. A
  /// commit does this itself. Not collective.
  ///
  /// After a regroup it also waits until NCCL has freed the old communicator, which would spoil a
  /// graph capture in CUDA's global mode.
  void synchronize() const;

  Counters counters() const;
  /// Whether a FatalError has ended this context's collective calls.
  bool failed() const noexcept;
  /// Ends this context's collective calls now, on any thread. The other ranks get a FatalError with
  /// `cause`. With Options::survive, this rank leaves the job instead, and is lost to them.
  void fail(std::string_view cause);
  /// In place of a collective `call`, such as "all_gather", for which this rank has bad input.
  /// Throws an AgreedError with `cause` on every rank.
  void refuse(std::string_view call, std::string_view cause);
  /// How many collective calls this rank has begun in its group.
  std::uint64_t collective_calls() const noexcept;

  // For a job with Options::survive. A lost rank is a FatalError with ErrorCode::rank_lost, which
  // names the same ranks on every survivor.

  bool survives() const noexcept;
  /// Whether this process came to a job that was running, or was voted out of it, and has not
  /// committed a step since. Until its first regroup it is rank 0 of a group of its own.
  bool is_newcomer() const noexcept;
  /// Whether the group has failed, or this process has yet to join, or the last commit_step has
  /// found newcomers waiting.
  bool should_regroup() const noexcept;
  /// Collective among the survivors and the newcomers, who all get new ranks. The survivors keep
  /// their order, and come first. Stores and working copies live on, but snapshots from before can
  /// fetch no more. It starts over if further ranks are lost meanwhile. No other thread may use the
  /// context, its stores or its working copies during it.
  Regrouping regroup();
  /// Collective, between a step's last collective call and its first change to the model. Either it
  /// returns on every rank that stays in the job, or it throws on them all. On GPUs it waits for
  /// the averages that are queued.
  void commit_step();
  /// In place of commit_step, for a rank that cannot finish its step but stays in the job. The
  /// group ends as after a loss, with no ranks in the error, so that all regroup and run the step
  /// again.
  void abort_step();
  /// Throws unless a majority of the ranks has had this one in the job within half of the heartbeat
  /// timeout. It waits only if they have not said so. A save asks them itself.
  void confirm_membership() const;

  /// For a newcomer that prepares before its first regroup, while the members go on without it.
  /// Waits until each member that it can hear has answered, and returns the answers.
  std::vector<std::string> ask_members(std::string_view question);
  /// For a member: those of the newcomers that have neither joined nor gone yet. It does not wait.
  std::vector<Question> questions() const;
  void answer(const Question& question, std::string_view text);

 private:
  friend struct detail::Access;
  friend class DeviceScope;
  template <class T>
  friend class DeviceLocal;
  explicit Context(std::shared_ptr<detail::ContextState> state);
  /// Throws if it is not one of devices().
  std::size_t index_of(Device device) const;

  std::shared_ptr<detail::ContextState> state_;
};

/// Makes a device the calling thread's current one, for that context and for CUDA, until the scope
/// ends.
class REPLIQ_API DeviceScope {
 public:
  DeviceScope(const Context& context, Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  std::shared_ptr<detail::ContextState> state_;
  int previous_ordinal_ = 0;
};

}  // namespace repliq
