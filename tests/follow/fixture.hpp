#pragma once

#include <optional>
#include <string>

#include "lazy/fixture.hpp"

namespace repliq::test {

inline constexpr const char* token = "the tests' token";

/// A served store, and followers of it in the same process, each with a context of its own.
class FollowTest : public ::testing::Test {
 protected:
  struct Server {
    explicit Server(const Options& options, std::string_view name = "test")
        : context(options), store(context, name, {.mode = Sync::lazy}) {}

    Context context;
    Store store;
  };

  /// Without shared memory or GPUs to map, followers are to each other as those of different hosts.
  static Options apart(Deltas deltas = Deltas::off) {
    return {.devices = "host", .deltas = deltas, .shared_memory = false, .token = token};
  }
  static Options usual(Deltas deltas = Deltas::off) {
    return {.deltas = deltas, .alone = true, .token = token};
  }

  FollowTest() { server.emplace(usual(Deltas::always)); }

  Store& store() { return server.value().store; }
  void serve(const ServeOptions& options = {}) { address = store().serve(address, options); }
  /// A new process would have the same address, and nothing else.
  void restart(std::string_view name = "test") {
    server.reset();
    server.emplace(usual(Deltas::always), name);
  }
  /// Sets each of `names` to a pattern of its own, as one version.
  std::uint64_t commit(const std::vector<std::string>& names, std::size_t bytes,
                       std::uint64_t seed) {
    Transaction change = store().begin();
    for (const std::string& name : names) {
      const Bytes values = pattern(bytes, seed++);
      change.set(name, Array::borrow(values));
    }
    return change.commit();
  }
  static Bytes read(const Follower& follower, const Array& array) {
    return read_back(follower.context(), array);
  }
  static std::uint64_t received(const Follower& follower) {
    return follower.context().counters().tcp.bytes_received;
  }
  std::size_t live_bytes() { return replica_stats(server.value().context).live_bytes; }

  std::optional<Server> server;
  std::string address = "127.0.0.1:0";
};

}  // namespace repliq::test
