#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include <nccl.h>

#include "comm/call.hpp"
#include "device/backend.hpp"

namespace repliq::detail {

/// Throws unless `status` is success or "in progress".
void check_nccl(ncclResult_t status, std::string_view call);

/// Another rank has given up on the step that this one was waiting for.
class Alarm : public std::exception {};

/// This rank's part of one nonblocking NCCL communicator: a member for each of its GPUs.
class Clique {
 public:
  struct Member {
    Queue queue;
    int nccl_rank;
    ncclComm_t communicator = nullptr;
  };

  Clique(Backend& backend, std::vector<Member> members)
      : backend_(backend), members_(std::move(members)) {}
  ~Clique() { abort(); }
  Clique(const Clique&) = delete;
  Clique& operator=(const Clique&) = delete;

  const std::vector<Member>& members() const noexcept { return members_; }

  // Each of these throws on an NCCL error, at the deadline, or when another rank raises the alarm.
  // After that the only thing left to do is abort.

  void connect(Call& call, const ncclUniqueId& id, int nccl_ranks);
  /// Runs `enqueue` for each member inside one group, and returns when all of it is on the
  /// streams, with an event for each member.
  std::vector<Event> launch(Call& call, const std::function<void(const Member&)>& enqueue);
  /// As Call::wait, watching for errors: after one, NCCL's kernels may never end.
  void wait(Call& call, std::string_view what, const std::function<bool()>& done);
  void close(Call& call);

  /// Ends whatever is in flight, and frees the communicator. Takes a bounded time.
  void abort() noexcept;

 private:
  /// Runs `each` for every member inside one group, and waits until NCCL has acted on it.
  void as_group(Call& call, std::string_view what, const std::function<void(Member&)>& each);
  bool settled() const;

  Backend& backend_;
  std::vector<Member> members_;
};

}  // namespace repliq::detail
