#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <repliq/context.hpp>
#include <repliq/export.hpp>
#include <repliq/store.hpp>

namespace repliq {

namespace detail {
class FollowerService;
}  // namespace detail

struct FollowOptions {
  /// What the server's status calls this follower. By default, its host and its process id.
  std::string name{};
  /// Whether it passes arrays on to other followers, for which it opens a port.
  bool relay = true;
};

/// A follower's link to its server.
struct ConnectionStatus {
  /// Whether new versions can come. They cannot through a server whose own source has failed.
  bool connected = false;
  /// While it is not: why, and for how long.
  std::string cause{};
  double seconds_cut_off = 0;
  /// The server's number for the follower's newest version. The two differ after a restart of the
  /// server, and this is 0 until the new one has a version.
  std::uint64_t server_version = 0;
  std::uint64_t reconnections = 0;
};

/// A read-only lazy store that follows a served one, from outside its job.
///
/// It calls its server again whenever it is cut off, and what is resident stays readable meanwhile.
/// Its version never goes backwards. No call on it is collective: `sync` asks for the server's
/// newest version, and `verify` compares what is resident with the digests of the commit.
///
/// It follows until its last copy, snapshot and pull have gone, or its context is closed.
class REPLIQ_API Follower : public Store {
 public:
  /// Its own, of one rank. Working copies that pull from it must be made with this.
  Context& context() const noexcept { return *shared_context_; }
  /// The same, for an owner that may outlive the follower.
  const std::shared_ptr<Context>& shared_context() const noexcept { return shared_context_; }
  ConnectionStatus connection() const;

 private:
  friend struct detail::Access;
  Follower(Store store, std::shared_ptr<Context> context,
           std::shared_ptr<detail::FollowerService> service);

  std::shared_ptr<Context> shared_context_;
  std::shared_ptr<detail::FollowerService> service_;
};

/// Follows the store that is served at HOST:PORT, and returns with its newest version, of which
/// nothing is resident yet. It needs the server's token, and no MPI or launcher. It waits for a
/// server that is not there yet, for the options' `start_timeout`.
REPLIQ_API Follower follow(std::string_view address, const Options& options = {},
                           const FollowOptions& follow_options = {});

}  // namespace repliq
