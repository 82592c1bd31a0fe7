#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <repliq/follower.hpp>

#include "replication/follow/mesh_service.hpp"
#include "replication/follow/relays.hpp"
#include "replication/log/history.hpp"

namespace repliq::detail {

/// The replication service of a follower's one store. It keeps a link to the server, calls again
/// whenever that ends, fetches from the sources that the server names, and is a source for others.
///
/// Its links to other followers end with the server's, whose numbers they bear.
class FollowerService final : public MeshService {
 public:
  FollowerService(LocalState& local, Group& group, std::shared_ptr<Bases> bases,
                  std::string address, const std::string& token, const FollowOptions& options);
  ~FollowerService() override { stop(); }

  // Any thread may call these.

  /// Waits for the first connection, and returns the name of the store.
  std::string wait_for_server(std::chrono::milliseconds timeout);
  /// Waits until the store has the version that the server had at that connection.
  void wait_for_first_version(std::chrono::milliseconds timeout);
  /// The same for the version that the server has now. Throws once it has been cut off for a while.
  void sync() override;
  ConnectionStatus connection() const;
  std::string why_cut_off() const override { return connection().cause; }

 private:
  /// What other threads see.
  struct Shared {
    /// The last, from any connection.
    std::optional<schema::WelcomeT> welcome{};
    bool is_connected = false;
    std::uint64_t connections = 0;
    Clock::time_point cut_off_at = Clock::now();
    /// When the server began to say that it has a fault.
    Clock::time_point faulty_since{};
    ErrorCode code = ErrorCode::transport;
    std::string cause{};
    /// The newest version that the store has, in the server's numbers.
    std::uint64_t version = 0;
    /// How many syncs have asked for the server's version, and how many have been answered.
    std::uint64_t hails = 0;
    std::uint64_t answered_hails = 0;
  };

  std::string name_of(int peer) const override;
  bool on_this_node(int peer) const override;
  bool maps_gpus_of(int peer) const override {
    return peer != server_peer && peer < first_shard_server && on_this_node(peer);
  }
  bool is_origin(int source) const override { return source >= first_shard_server; }
  bool maps_host_of(int peer) const override {
    return local_.pools->arena() != nullptr && maps_gpus_of(peer);
  }
  bool reach(int source) override;
  void pass_over(int relay, std::string_view cause) override;
  void time_out(const Error& error) override { stall_ = error; }

  void note_order(const std::shared_ptr<FetchOrder>& order) override { orders_.push_back(order); }
  void on_opening(int peer, const Card& card) override;
  void on_ending(const Mesh::Change& ending, bool was_needed) override;
  bool hear(int from, MessageBody& body) override;
  bool attend() override;
  Clock::duration time_to_rest() const override;
  void tidy() override;
  std::exception_ptr on_failure(ErrorCode code, const std::string& message) override;
  void on_close() noexcept override;

  /// Null before the store is made, and after it has gone.
  History* history() const;
  void welcome(const schema::WelcomeT& welcome);
  /// Why a server that says this is not to be followed, or empty.
  std::string objection_to(const schema::WelcomeT& welcome) const;
  void meet_if_due();
  void cut_off(ErrorCode code, const std::string& cause);
  void follow_orders();
  void report_progress();
  Error cut_off_error(std::string_view action) const;
  /// `done` runs under the mutex.
  void wait_until(FunctionRef<bool()> done, std::chrono::milliseconds timeout,
                  std::string_view action);
  template <class Change>
  void publish(Change change);

  const std::string address_;
  /// How long a read waits for a server that has gone.
  const Clock::duration reconnection_patience_;

  bool is_calling_ = false;
  bool is_closed_ = false;
  bool has_had_store_ = false;
  bool has_met_ = false;
  Clock::time_point next_call_;
  Clock::time_point connected_at_;
  Clock::duration backoff_{};
  std::minstd_rand jitter_{static_cast<std::uint32_t>(unique_number())};
  std::uint64_t sent_hails_ = 0;
  std::string last_objection_;

  Relays relays_;
  /// The followers that fetch from this one, and the relays that it has passed over.
  std::set<int> readers_;
  std::set<int> passed_over_;
  std::optional<Error> stall_;

  std::vector<std::shared_ptr<FetchOrder>> orders_;
  std::vector<std::uint64_t> fetching_;
  /// The newest of the follower's own versions whose fetch has succeeded.
  std::uint64_t fetched_version_ = 0;
  std::uint64_t bytes_relayed_ = 0;
  std::optional<std::array<std::uint64_t, 3>> reported_progress_;

  /// The thread takes it only to write, and to read `hails`.
  mutable std::mutex shared_mutex_;
  std::condition_variable shared_changed_;
  Shared shared_;
};

}  // namespace repliq::detail
