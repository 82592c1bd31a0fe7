#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include <repliq/serving.hpp>

#include "replication/follow/mesh_service.hpp"
#include "replication/follow/shard_owners.hpp"
#include "replication/log/history.hpp"

namespace repliq::detail {

/// Serves one store to followers, from one of its ranks. That rank answers for every pack, and
/// first fetches from its job those that it lacks. So the followers know nothing of ranks or
/// writers. For shards, it names their owner's ShardServer as the source, and fetches only if that
/// fails.
///
/// It lends no memory, so that no follower can hold or touch the job's.
class Publisher final : public MeshService {
 public:
  /// `key` is the store's in this process. The replicator must last until stop.
  Publisher(const Replicator& replicator, std::shared_ptr<History> history, std::uint64_t key,
            std::string_view address, const std::string& token, const ServeOptions& options);
  ~Publisher() override { stop(); }

  const std::string& address() const noexcept { return address_; }
  /// Any thread may call it.
  ServerStatus status() const;

 private:
  struct Follower {
    std::string name;
    /// As a source for others.
    Holders::Place place;
    /// Until then it is no source, as one has failed to fetch from it.
    std::optional<Clock::time_point> passed_over_until{};
    schema::ProgressT progress{};
    std::uint64_t bytes_sent = 0;
  };
  /// A manifest, and the followers that wait for the digests in it.
  struct Outgoing {
    VersionRef base;
    Update update;
    Message manifest{};
    std::vector<std::pair<int, Announcement>> waiting{};
  };

  std::string name_of(int peer) const override;
  bool on_this_node(int peer) const override { return shares_node_with(peer); }
  std::optional<Holders::Place> place_of(int peer) const override;
  bool answers_for(const Pack& /*pack*/) const override { return true; }
  std::optional<int> origin_of(const Pack& pack, int reader) const override;
  int reader_number(int peer) const override { return -peer; }
  void introduce(int reader, schema::SourcesT& sources) const override;
  bool obtain(const std::shared_ptr<Pack>& pack) override;

  void on_opening(int peer, const Card& card) override;
  void on_ending(const Mesh::Change& ending, bool was_needed) override;
  bool hear(int from, MessageBody& body) override;
  bool attend() override;
  Clock::duration time_to_rest() const override;
  void tidy() override;
  std::exception_ptr on_failure(ErrorCode code, const std::string& message) override;
  void on_close() noexcept override;

  void welcome(int peer, std::uint64_t serial);
  /// Tells every follower if this process has ceased to get new versions, or gets them again.
  void look_for_fault();
  void note_eviction(const Audience::Eviction& eviction);
  void queue(const Audience::News& news);
  /// Sends the announcements whose digests are known, and says whether there were any.
  bool announce();

  const Replicator& replicator_;
  const std::shared_ptr<History> history_;
  const std::chrono::milliseconds lease_;
  const std::uint64_t own_node_;
  std::string address_;
  ShardOwners shard_owners_;

  /// By their versions and their bases.
  std::map<std::pair<std::uint64_t, std::uint64_t>, Outgoing> outgoing_;
  /// The fetches from the job, by pack.
  std::map<std::uint64_t, std::shared_ptr<FetchOrder>> orders_;

  /// The thread takes it only to write these.
  mutable std::mutex status_mutex_;
  std::unordered_map<int, Follower> followers_;
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t evictions_ = 0;
  std::string fault_;
};

}  // namespace repliq::detail
