#include <algorithm>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "protocol/follower_world.hpp"
#include "protocol/require.hpp"
#include "replication/fetch/holders.hpp"

namespace repliq::test {
namespace {

/// Returns how many versions were evicted.
std::uint64_t follow_on_schedule(unsigned seed, bool may_pin) {
  std::mt19937 random(seed);
  FollowerWorld world(static_cast<int>(1 + random() % 9), random() % 4);
  std::vector<bool> is_frozen(world.followers());
  for (int step = 0; step < 1500; ++step) {
    const int follower = static_cast<int>(random() % world.followers());
    const unsigned choice = random() % 400;
    if (choice < 40) {
      world.commit(random());
    } else if (choice < 100) {
      world.server_speaks();
    } else if (choice < 170) {
      world.server_hears(follower);
    } else if (choice < 176) {
      world.pass_time();
    } else if (choice < 181) {
      world.disconnect(follower);
    } else if (choice < 184) {
      world.end_leases();
    } else if (choice < 186) {
      world.restart_follower(follower);
    } else if (choice < 187) {
      world.restart_server();
    } else if (choice < 195) {
      is_frozen[follower] = random() % 3 == 0;
    } else if (is_frozen[follower]) {
      continue;
    } else if (choice < 220) {
      world.connect(follower);
    } else if (choice < 290) {
      world.follower_hears(follower);
    } else if (choice < 360) {
      world.follower_speaks(follower);
    } else if (choice < 380) {
      if (may_pin) world.pin(follower);
    } else {
      world.unpin(follower, random());
    }
    world.require_promises();
    require(may_pin || world.kept_versions() <= 5, "idle followers hold more than five versions");
  }
  world.settle();
  world.require_promises();
  world.require_rest();
  return world.evictions();
}

TEST(Followers, KeepTheirPromisesThroughJoinsEvictionsLostMessagesAndRestarts) {
  std::uint64_t evictions = 0;
  for (unsigned seed = 0; seed < schedules(); ++seed)
    ASSERT_NO_THROW(evictions += follow_on_schedule(seed, seed % 4 != 0)) << "seed " << seed;
  EXPECT_GT(evictions, schedules());
}

TEST(Followers, AThousandCostTheServerOneMessageEachAndOneCopy) {
  constexpr int followers = 1000;
  FollowerWorld world(followers, 4);
  world.settle();
  const std::uint64_t joins = world.followers_messages();
  for (int commit = 0; commit < 10; ++commit) {
    world.commit(1);
    world.settle();
  }
  EXPECT_EQ(world.servers_messages(), 10 * followers);
  EXPECT_EQ(world.followers_messages() - joins, 10 * followers);

  // Each is on a host of its own, and they read one array in any order. The server is 0.
  std::vector<int> readers(followers);
  std::iota(readers.begin(), readers.end(), 1);
  std::shuffle(readers.begin(), readers.end(), std::mt19937(1));
  const auto place_of = [](int peer) {
    return detail::Holders::Place{static_cast<std::uint64_t>(peer)};
  };
  detail::Holders holders;
  std::vector<int> copies_out(followers + 1);
  std::vector<int> hops(followers + 1);
  for (const int reader : readers) {
    const int source = holders.source_for(reader, 0, 0, place_of);
    ++copies_out[source];
    hops[reader] = hops[source] + 1;
  }
  EXPECT_EQ(copies_out[0], 1);
  EXPECT_EQ(std::ranges::max(copies_out), 2);
  EXPECT_EQ(std::ranges::max(hops), 13);
}

TEST(Holders, PassOverFollowersThatHaveGoneOrCannotBeReached) {
  using Place = detail::Holders::Place;
  std::vector<std::optional<Place>> places{
      Place{0}, Place{0}, Place{2, false, false}, Place{3}, Place{4}, Place{5}, Place{0}};
  detail::Holders holders;
  const auto source_for = [&](int reader) {
    return holders.source_for(reader, 0, 0, [&](int peer) { return places[peer]; });
  };
  EXPECT_EQ(source_for(1), 0);
  EXPECT_EQ(source_for(2), 0) << "one on the server's host would send over the server's link";
  EXPECT_EQ(source_for(3), 0) << "the one before cannot be reached";
  EXPECT_EQ(source_for(4), 3);
  places[4].reset();
  EXPECT_EQ(source_for(5), 3);
  EXPECT_EQ(source_for(6), 1);
}

}  // namespace
}  // namespace repliq::test
