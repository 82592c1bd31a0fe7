#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/thread_pool.hpp"
#include "group/fabric.hpp"

namespace repliq::detail {

/// Runs the NCCL transfers of fetches. Each needs a thread, since its launch waits for the peer.
class NcclLauncher {
 public:
  explicit NcclLauncher(Group& group) : group_(group) {}

  /// Keeps `memory` until the transfer has succeeded.
  std::shared_ptr<const Task> launch(GpuLinks::Exchange exchange, GpuLinks::Turn turn,
                                     std::shared_ptr<const void> memory) {
    Meter& meter = group_.traffic().nccl;
    for (const Bytes buffer : exchange.buffers)
      meter.count({1, exchange.sends ? buffer.size() : 0, exchange.sends ? 0 : buffer.size()});
    const std::optional<int> reader = exchange.sends ? std::optional(exchange.peer) : std::nullopt;
    const auto task = std::make_shared<Task>(
        [this, &meter, exchange = std::move(exchange), turn = std::move(turn)]() mutable {
          const GpuLinks::Turn held = std::move(turn);
          const Meter::Use use(meter);
          group_.fabric().devices.transport->gpu_links()->run(exchange, group_.timeout());
        });
    running_.push_back({task, reader, std::move(memory)});
    task->start();
    return task;
  }

  /// Calls `on_sent` with the reader of each send that has succeeded, and says whether any transfer
  /// is still running. Throws if one has failed.
  bool poll(FunctionRef<void(int)> on_sent) {
    for (std::size_t i = running_.size(); i-- > 0;) {
      if (!running_[i].task->finished()) continue;
      running_[i].task->throw_if_failed();
      if (running_[i].reader) on_sent(*running_[i].reader);
      running_.erase(running_.begin() + i);
    }
    return !running_.empty();
  }

  void abort() noexcept {
    if (running_.empty()) return;
    group_.fabric().devices.transport->gpu_links()->cancel();
    for (const Launch& launch : running_) launch.task->wait();
  }

 private:
  struct Launch {
    std::shared_ptr<Task> task;
    std::optional<int> reader;
    std::shared_ptr<const void> memory;
  };

  Group& group_;
  std::vector<Launch> running_;
};

}  // namespace repliq::detail
