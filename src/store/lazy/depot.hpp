#pragma once

#include <algorithm>
#include <chrono>
#include <future>
#include <utility>
#include <vector>

#include "comm/mailbox.hpp"
#include "store/lazy/letters.hpp"
#include "store/runtime.hpp"

namespace repliq::detail {

/// What the two halves of a progress thread share: the one that fetches, and the one that serves.
class Depot {
 public:
  /// The most that one request asks for from exported memory.
  static constexpr std::size_t slot_bytes = 8 * mib;

  /// Of an NCCL transfer: the rank that it sent to, if any.
  using Outcome = std::shared_future<std::int64_t>;

  explicit Depot(Runtime& runtime)
      : runtime(runtime), mailbox(runtime.job.channel(), runtime.traffic) {}

  Runtime& runtime;
  Mailbox mailbox;
  /// From then on nothing is sent, so that the ranks can count what is still on its way.
  bool closing = false;

  void send(int to, Message letter) {
    if (!closing) mailbox.send(to, std::move(letter));
  }
  bool on_this_node(int rank) const {
    return runtime.job.channel().node_of()[rank] == runtime.job.channel().node();
  }
  /// Chunks start where a kernel can read them.
  std::size_t chunk_bytes() const { return runtime.settings.chunk_bytes & -block_alignment; }
  /// How long a relay may be silent before its readers turn to the owner.
  Clock::duration patience() const {
    return std::min<Clock::duration>(Clock::duration(runtime.job.timeout()) / 4,
                                     std::chrono::seconds(5));
  }
  Queue queue(std::size_t device) const {
    return runtime.backend().queue(runtime.backend().devices()[device], Lane::background);
  }
  void finish(Queue queue) const { wait(runtime.backend().record(queue)); }

  /// Runs an NCCL transfer on a thread of its own, since its launch waits for the other rank.
  Outcome exchange(GpuLinks::Exchange exchange, GpuLinks::Turn turn,
                   std::shared_ptr<const void> memory) {
    for (const Bytes buffer : exchange.buffers) {
      runtime.traffic.nccl.count(
          {1, exchange.sends ? buffer.size() : 0, exchange.sends ? 0 : buffer.size()});
    }
    auto run = [this, exchange = std::move(exchange), turn = std::move(turn)]() mutable {
      const GpuLinks::Turn held = std::move(turn);
      const Meter::Use use(runtime.traffic.nccl);
      runtime.transport->gpu_links()->run(exchange, runtime.job.timeout());
      return exchange.sends ? exchange.peer : no_rank;
    };
    return exchanges_
        .emplace_back(std::async(std::launch::async, std::move(run)), std::move(memory))
        .first;
  }
  static bool is_over(const Outcome& exchange) {
    return exchange.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  /// Says whether any are still running. Throws if one has failed, and then keeps its memory.
  bool poll_exchanges() {
    for (std::size_t i = exchanges_.size(); i-- > 0;) {
      if (!is_over(exchanges_[i].first)) continue;
      if (const std::int64_t reader = exchanges_[i].first.get(); reader != no_rank)
        send(static_cast<int>(reader), letter(LetterKind::sent).take());
      exchanges_.erase(exchanges_.begin() + i);
    }
    return !exchanges_.empty();
  }
  void abort_exchanges() noexcept {
    if (exchanges_.empty()) return;
    runtime.transport->gpu_links()->cancel();
    for (const auto& [exchange, memory] : exchanges_) exchange.wait();
  }

 private:
  std::vector<std::pair<Outcome, std::shared_ptr<const void>>> exchanges_;
};

}  // namespace repliq::detail
