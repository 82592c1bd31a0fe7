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

#include "net/progress_thread.hpp"
#include "replication/fetch/server.hpp"

namespace repliq::detail {

class History;
class ShardServers;

/// The event loop that announces versions, fetches and serves, on a thread of its own. Any thread
/// may call it. Its subclasses say who the peers are, and what it means to lose one.
class ReplicationService : protected Members {
 public:
  virtual ~ReplicationService() = default;

  void add(std::shared_ptr<History> history);
  void submit(std::shared_ptr<FetchOrder> order);
  /// That store's history may have something to say.
  void note_change(std::uint64_t store);
  /// Throws if the order has failed, or the thread is stuck.
  bool wait_for(const FetchOrder& order, std::chrono::milliseconds time) const;
  /// If this process has just been frozen, gives it a moment to hear of the versions since then.
  /// The one that it has may no longer be kept.
  void catch_up();

  /// This rank is waiting for that one, which must therefore show that it is alive.
  virtual void ask_after(int /*rank*/) noexcept {}
  /// Has the packs' owners tell their digests.
  virtual void ask_for_digests(const Packs& /*packs*/) {}
  /// Null unless the peers are a group's ranks.
  virtual ShardServers* shard_servers() noexcept { return nullptr; }
  /// Why a follower hears of no new versions, or empty.
  virtual std::string why_cut_off() const { return {}; }
  /// Waits for the version that a follower's server has now.
  virtual void sync() {}
  /// Ends the thread, and fails what is on order. A subclass's destructor must call it.
  void stop() noexcept;
  bool has_stopped() const;

 protected:
  /// The state that only the thread uses.
  struct Engine {
    ServiceContext service;
    Fetcher fetcher{service};
    Server server{service, fetcher};
    std::map<std::uint64_t, std::shared_ptr<History>> histories{};
    /// The stores to speak for in this step.
    std::set<std::uint64_t> changed{};
  };

  ReplicationService(LocalState& local, Group& group) : local_(local), group_(group) {}
  /// Once the subclass is whole.
  void start(std::shared_ptr<Bases> bases, Endpoint& endpoint, Terms terms);
  void wake();
  void nap(std::chrono::microseconds time) { thread_.value().nap(time); }
  void refuse_orders(const std::exception_ptr& error);
  /// Gives a message to the server or the fetcher.
  void dispatch(int from, MessageBody& body);
  static std::exception_ptr context_has_gone();

  // The parts of a step, in order. The two that return a flag say whether they did anything.

  /// Runs even after a failure.
  virtual void before_step() noexcept {}
  virtual void note_order(const std::shared_ptr<FetchOrder>& /*order*/) {}
  virtual bool before_messages() = 0;
  virtual void deliver(int from, const Message& message) = 0;
  virtual bool after_transfers() = 0;
  /// Every 100 ms.
  virtual void tidy() {}

  /// An error that is no one fetch's or peer's has ended the work. Returns what orders get.
  virtual std::exception_ptr on_failure(ErrorCode code, const std::string& message);
  /// Once the thread has ended. Says whether the endpoint has let go of all memory.
  virtual bool wind_up() noexcept = 0;

  LocalState& local_;
  Group& group_;
  std::shared_ptr<Engine> engine_;

 private:
  bool step() noexcept;
  bool work();
  bool speak();
  void note_pause(Clock::time_point now);

  bool broken_ = false;
  Clock::time_point next_tidying_;
  std::atomic<Clock::time_point> last_step_ = Clock::now();
  /// The last step before the pause that was last noticed, and when the news since should be here.
  std::atomic<Clock::time_point> paused_after_{};
  std::atomic<Clock::time_point> caught_up_at_{};
  std::once_flag stopped_;

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<History>> new_histories_;
  std::set<std::uint64_t> changed_stores_;
  std::vector<std::shared_ptr<FetchOrder>> new_orders_;
  /// Why orders are no longer taken.
  std::exception_ptr refusal_;
  std::optional<ProgressThread> thread_;
};

}  // namespace repliq::detail
