#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "group/call.hpp"
#include "group/liveness.hpp"
#include "model/local_state.hpp"
#include "net/progress_thread.hpp"
#include "replication/bases.hpp"
#include "replication/fetch/order.hpp"

namespace repliq::detail {

class History;

/// The event loop that announces versions, fetches and serves for all of a rank's lazy stores, on a
/// thread of its own. Any thread may call it.
///
/// An error that is not one fetch's own ends the thread and fails the context.
class ReplicationService {
 public:
  ReplicationService(LocalState& local, Group& group, Bases& bases);
  ~ReplicationService();

  void add(std::shared_ptr<History> history);
  void submit(std::shared_ptr<FetchOrder> order);
  /// That store's history may have something to say.
  void note_change(std::uint64_t store);
  /// This rank is waiting for that one, which must therefore show that it is alive.
  void ask_after(int rank) noexcept { liveness_.ask_after(rank); }
  /// Throws if the order has failed, or the thread is stuck.
  bool wait_for(const FetchOrder& order, std::chrono::milliseconds time) const;

  /// Collective. Fails what is on order, and waits until no message is on its way to any rank.
  void drain(Call& call);
  /// Ends the thread. Unless it was drained, what the endpoint may still use is never freed.
  void stop() noexcept;

 private:
  struct Engine;
  /// How things stood after a step.
  struct Tally {
    std::int64_t messages_on_their_way;
    bool quiet;
  };

  bool step() noexcept;
  bool work();
  void deliver(int from, const Message& message);
  void refuse_orders(const std::exception_ptr& error);

  Group& group_;
  /// The state that only the thread uses.
  std::shared_ptr<Engine> engine_;
  LivenessMonitor liveness_{group_};
  bool broken_ = false;
  bool drained_ = false;
  Clock::time_point next_tidying_;
  std::atomic<Clock::time_point> last_step_ = Clock::now();

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<History>> new_histories_;
  std::set<std::uint64_t> changed_stores_;
  std::vector<std::shared_ptr<FetchOrder>> new_orders_;
  /// Why orders are no longer taken.
  std::exception_ptr refusal_;
  bool closing_ = false;
  std::optional<Tally> tally_;

  std::optional<ProgressThread> thread_;
};

}  // namespace repliq::detail
