#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>
#include <vector>

#include <nccl.h>

#include "device/backend.hpp"
#include "group/nccl/stall_guard.hpp"
#include "group/transport.hpp"

namespace repliq::detail {

/// Throws unless `status` is success or "in progress".
void check_nccl(ncclResult_t status, std::string_view call);

/// Another rank has given up on the step that this one was waiting for.
class Alarm : public std::exception {};

/// This rank's part of one nonblocking NCCL communicator: a member for each of its GPUs.
class Clique final : public GpuLinks, public GpuCollectives {
 public:
  struct Member {
    Queue queue;
    int nccl_rank;
    ncclComm_t communicator = nullptr;
  };

  /// `numbering` has the NCCL rank of each device of each rank.
  Clique(Backend& backend, const Group& group, std::vector<std::vector<int>> numbering);
  ~Clique() override { abort(); }
  Clique(const Clique&) = delete;
  Clique& operator=(const Clique&) = delete;

  const std::vector<Member>& members() const noexcept { return members_; }

  const std::vector<int>& nccl_ranks_of(int rank) const { return numbering_[rank]; }

  /// For each member, the end of the work now on its stream.
  std::vector<Event> record() const;

  Turn try_turn() override;
  void run(const Exchange& exchange, Clock::duration timeout) override;
  void cancel() noexcept override { aborted_ = true; }
  Turn wait_for_turn(Call& call) override;

  // Each of these throws on an NCCL error, at the deadline, or when another rank raises the alarm.
  // After that the only thing left to do is abort.

  void connect(Call& call, const ncclUniqueId& id, int nccl_ranks);
  /// Runs `enqueue` for each member inside one group, and returns when all of it is on the
  /// streams.
  void launch(Call& call, FunctionRef<void(const Member&)> enqueue);
  void all_reduce(Call& call, std::span<std::byte* const> buffers, std::size_t bytes,
                  DType dtype) override;
  void broadcast(Call& call, std::span<std::byte* const> buffers, std::size_t bytes,
                 int root) override;
  void wait(Call& call, std::string_view what, FunctionRef<bool()> done) override;
  void close(Call& call);

  void abort() noexcept override;

 private:
  /// Runs `each` for every member inside one group, and waits until NCCL has acted on it.
  void as_group(Call& call, std::string_view what, FunctionRef<void(Member&)> each);
  void start_group(FunctionRef<void(Member&)> each);
  bool settled() const;
  /// Keeps the communicators from being aborted. Throws if they have been.
  std::unique_lock<std::mutex> lock_communicators() const;
  /// Whether a regroup may go on while NCCL is still freeing this communicator.
  bool may_end_in_background() const noexcept;
  void start_abort() noexcept;
  void abort_if_stuck() noexcept;

  Backend& backend_;
  int rank_;
  std::size_t node_ranks_;
  bool may_regroup_;
  std::vector<std::vector<int>> numbering_;
  std::vector<Member> members_;
  mutable std::mutex communicators_mutex_;
  std::atomic<bool> turn_taken_ = false;
  std::atomic<bool> collective_waits_ = false;
  std::atomic<bool> aborted_ = false;
  std::once_flag abort_once_;
  bool awaits_abort_ = false;
  std::atomic<bool> was_stuck_ = false;
  /// Whether NCCL may have work that it has not yet put on the streams.
  mutable std::atomic<bool> is_launching_ = false;
  /// Last, as its thread uses the rest.
  mutable StallGuard guard_;
};

}  // namespace repliq::detail
