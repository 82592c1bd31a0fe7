#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "core/backoff.hpp"
#include "model/pack.hpp"
#include "replication/fetch/holders.hpp"
#include "replication/messages.hpp"

namespace repliq::detail {

/// How a replication service deals with its peers.
struct Terms {
  /// The number by which they know this process.
  int self;
  /// The paths that they may ask for, and the one by which they lend host memory.
  std::set<Path> paths;
  Path loan = Path::loan;
  /// How long a relay may be silent before its readers turn elsewhere.
  Clock::duration patience;
  /// For how long a relay keeps its readers waiting while nothing comes to it either.
  Clock::duration stalling{};
  /// The most that one request may ask of the network.
  std::size_t largest_chunk;
  /// How many requests one reader may have open.
  std::size_t most_requests = unlimited;
  /// Whether more than one reader may ask for a chunk, so that its code is worth keeping.
  bool has_many_readers = true;
  /// If set, the key of the one store whose packs are served.
  std::optional<std::uint64_t> store{};
};

/// A server cannot get a pack from its job.
struct Unavailable : std::runtime_error {
  using runtime_error::runtime_error;
};

/// The peers of a replication service, as its fetcher and server need to know them: the ranks of a
/// group, a served store's followers, or a follower's server and relays.
class Members {
 public:
  /// For messages, such as "rank 3 (on gpu1)".
  virtual std::string name_of(int peer) const = 0;
  virtual bool on_this_node(int peer) const = 0;
  /// Whether this process may map the peer's GPU memory, and its host memory.
  virtual bool maps_gpus_of(int /*peer*/) const { return false; }
  virtual bool maps_host_of(int /*peer*/) const { return false; }

  // For the server.

  /// None once the peer has gone, and wherever this process assigns no sources.
  virtual std::optional<Holders::Place> place_of(int /*peer*/) const { return std::nullopt; }
  /// Whether readers that no relay can serve come here for the pack.
  virtual bool answers_for(const Pack& /*pack*/) const { return false; }
  /// A peer that has the pack from its commit on, and sends it to `reader` in place of this
  /// process.
  virtual std::optional<int> origin_of(const Pack& /*pack*/, int /*reader*/) const {
    return std::nullopt;
  }
  /// The number under which the bases know a reader.
  virtual int reader_number(int peer) const { return peer; }
  /// Adds what `reader` needs to reach the sources that it has been assigned.
  virtual void introduce(int /*reader*/, schema::SourcesT& /*sources*/) const {}
  /// Starts getting a pack that this process lacks from beyond these peers. Says whether it is on
  /// its way, or else has gone. Throws OutOfMemory or Unavailable if it cannot come.
  virtual bool obtain(const std::shared_ptr<Pack>& /*pack*/) { return false; }

  // For the fetcher.

  /// Says whether a source that the owner has assigned is worth trying.
  virtual bool reach(int /*source*/) { return true; }
  /// Whether a source has its packs from their commit on, and so is trusted as their owner is.
  virtual bool is_origin(int /*source*/) const { return false; }
  /// A relay has been silent, or has sent wrong bytes.
  virtual void pass_over(int /*relay*/, std::string_view /*cause*/) {}
  /// An owner has been silent for the timeout.
  virtual void time_out(const Error& error) { throw Error(error); }

 protected:
  ~Members() = default;
};

}  // namespace repliq::detail
