#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>

#include "model/head.hpp"
#include "replication/log/version_log.hpp"
#include "replication/replicator.hpp"
#include "replication/service_context.hpp"

namespace repliq::detail {

/// The versions of one lazy store on this rank: it runs the VersionLog on real ones, and moves the
/// head. It outlives its store for as long as other ranks need it. Thread-safe.
class History : public std::enable_shared_from_this<History> {
 public:
  /// Call start next.
  History(const Replicator& replicator, std::uint64_t store, int writer,
          std::shared_ptr<Head> head);
  void start();

  std::uint64_t store() const noexcept { return store_; }
  /// On the writer. Throws if, with `next` as the head, snapshots would pin more than `limit`.
  void check_pins(const Version& next, std::size_t limit, const std::string& store_name) const;
  void commit(VersionRef version);
  /// As VersionLog::hand_over, with a null `version` if the head stays.
  void hand_over(int writer, VersionRef version);
  void leave() noexcept;

  // For the progress thread.
  void hear(ServiceContext& service, int from, MessageKind kind, MessageReader& reader);
  /// Says whether it sent anything.
  bool speak(ServiceContext& service);
  bool finished() const;
  /// No more will be sent or heard.
  void detach();

 private:
  using Lock = std::lock_guard<std::recursive_mutex>;

  /// The bytes that only snapshots would hold, and whose the oldest of those is.
  std::pair<std::size_t, std::string> pinned_beside(const Version& next) const;
  void install(VersionRef version);
  void unpin(std::uint64_t version) noexcept;
  void notify();

  const std::uint64_t store_;
  const std::shared_ptr<Head> head_;
  const std::shared_ptr<Bases> bases_;
  const bool keeps_bases_;
  /// Recursive, since replacing the head may drop a pin.
  mutable std::recursive_mutex mutex_;
  /// Null if there is no other rank to tell.
  ReplicationService* service_;
  /// The head, without its pin.
  VersionRef newest_;
  VersionLog log_;
};

}  // namespace repliq::detail
