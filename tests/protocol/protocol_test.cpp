#include <algorithm>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "protocol/require.hpp"
#include "protocol/world.hpp"
#include "replication/fetch/holders.hpp"

namespace repliq::test {
namespace {

auto on(const std::vector<int>& node_of) {
  return
      [&](int rank) { return detail::Holders::Place{static_cast<std::uint64_t>(node_of[rank])}; };
}

void run_schedule(unsigned seed) {
  std::mt19937 random(seed);
  World world(static_cast<int>(2 + random() % 5), 4);
  const auto any_rank = [&] { return static_cast<int>(random() % world.ranks()); };
  const auto acts = [&](int rank) { return !world.has_left(rank) && !world.in_hand_over(rank); };
  int stalled = -1;

  for (int step = 0; step < 600; ++step) {
    const int rank = any_rank();
    const unsigned choice = random() % 100;
    if (choice < 2) stalled = random() % 2 == 0 ? any_rank() : -1;
    if (choice % 25 == 3) world.pass_time();
    if (rank == stalled) continue;
    if (choice < 35) {
      world.hear(rank, random() % 2 == 0 ? world.writer() : any_rank());
    } else if (choice < 60) {
      world.speak(rank);
    } else if (choice < 70) {
      if (world.writer() != stalled && acts(world.writer()))
        world.commit(random(),
                     random() & random() & random());  // NOLINT(misc-redundant-expression)
    } else if (choice < 77) {
      if (!world.has_left(rank)) world.pin(rank);
    } else if (choice < 85) {
      world.unpin(rank, random());
    } else if (choice < 94) {
      if (world.in_hand_over(rank)) world.end_hand_over(rank);
    } else if (choice < 98) {
      if (random() % 2 == 0) world.settle(stalled);
      if (world.all_know_the_newest()) world.begin_hand_over(any_rank(), random() % 2 == 0);
    } else if (step > 400 && acts(rank)) {
      world.leave(rank);
    }
    for (int reader = 0; reader < world.ranks(); ++reader) world.read_everything(reader);
  }

  for (int rank = 0; rank < world.ranks(); ++rank) {
    if (world.in_hand_over(rank)) world.end_hand_over(rank);
  }
  world.settle();
  world.require_rest();
  for (int rank = 0; rank < world.ranks(); ++rank) {
    if (!world.has_left(rank)) world.leave(rank);
    for (int pin = 0; pin < 600; ++pin) world.unpin(rank, 0);
    world.settle();
    for (int reader = 0; reader < world.ranks(); ++reader) world.read_everything(reader);
    world.require_rest();
  }
}

TEST(VersionLog, KeepsItsPromisesOnRandomSchedules) {
  for (unsigned seed = 0; seed < schedules(); ++seed)
    ASSERT_NO_THROW(run_schedule(seed)) << "seed " << seed;
}

TEST(VersionLog, HoldsBackTwoVersionsForAFrozenRankAndTellsItOnce) {
  World world(3, 4);
  for (int commit = 0; commit < 100; ++commit) {
    world.commit(1, 0);
    world.settle(2);
  }
  EXPECT_EQ(world.kept(0), 3);
  EXPECT_EQ(world.writers_messages(), 100 + 1);
  world.settle();
  EXPECT_EQ(world.writers_messages(), 100 + 2);
  EXPECT_EQ(world.kept(0), 1);
}

TEST(VersionLog, HoldsFiveVersionsForIdleRanksThatFreezeOneAfterAnother) {
  World world(9, 4);
  const auto round = [&](int frozen) {
    for (int turn = 0; turn < 3; ++turn) {
      world.speak(0);
      for (int rank = frozen + 1; rank < world.ranks(); ++rank) {
        world.hear(rank, 0);
        world.speak(rank);
        world.hear(0, rank);
      }
    }
  };
  for (int frozen = 0; frozen < 8; ++frozen) {
    for (int commit = 0; commit < 3; ++commit) {
      world.commit(15, 0);
      EXPECT_LE(world.kept(0), 5);
      round(frozen);
    }
    world.pass_time();
    round(frozen);
    EXPECT_EQ(world.version_of(8), world.version_of(0));
    EXPECT_LE(world.kept(0), 5);
  }
  world.settle();
  world.require_rest();
}

TEST(VersionLog, KeepsTheSnapshotOfAFrozenRankHoweverFullItIs) {
  World world(9, 4);
  for (int rank = 1; rank < 9; ++rank) {
    world.commit(15, 0);
    world.settle();
    world.pin(rank);
  }
  world.settle();
  for (int commit = 0; commit < 20; ++commit) {
    world.commit(15, 0);
    world.pass_time();
    world.speak(0);
  }
  EXPECT_EQ(world.kept(0), 8 + 2);
  for (int rank = 1; rank < 9; ++rank) world.read_everything(rank);
}

TEST(VersionLog, At1024RanksSendsTwoMessagesARankAndOneCopyFromTheWriter) {
  constexpr int ranks = 1024;
  constexpr int commits = 10;
  World world(ranks, 4);
  for (int commit = 0; commit < commits; ++commit) {
    world.commit(1, 0);
    world.settle();
  }
  EXPECT_EQ(world.messages(), commits * 2 * (ranks - 1));
  EXPECT_EQ(world.writers_messages(), commits * (ranks - 1));

  // Eight ranks to a node read one array, in any order. The writer's neighbours do not ask.
  std::vector<int> node_of(ranks);
  for (int rank = 0; rank < ranks; ++rank) node_of[rank] = rank / 8;
  std::vector<int> readers(ranks - 8);
  std::iota(readers.begin(), readers.end(), 8);
  std::shuffle(readers.begin(), readers.end(), std::mt19937(1));
  detail::Holders holders;
  std::vector<int> copies_out(ranks / 8);
  std::vector<int> hops(ranks);
  for (const int reader : readers) {
    const int source = holders.source_for(reader, 0, 0, on(node_of));
    const int crosses = node_of[source] != node_of[reader] ? 1 : 0;
    copies_out[node_of[source]] += crosses;
    hops[reader] = hops[source] + crosses;
  }
  EXPECT_EQ(copies_out[0], 1);
  EXPECT_EQ(std::ranges::max(copies_out), 2);
  EXPECT_EQ(std::accumulate(copies_out.begin(), copies_out.end(), 0), ranks / 8 - 1);
  EXPECT_EQ(std::ranges::max(hops), 10);
}

TEST(Holders, NeverSendARankToOneThatAskedAfterIt) {
  const std::vector<int> node_of{0, 1, 1, 2, 3};
  detail::Holders holders;
  EXPECT_EQ(holders.source_for(1, 0, 0, on(node_of)), 0);
  EXPECT_EQ(holders.source_for(3, 0, 0, on(node_of)), 1);
  EXPECT_EQ(holders.source_for(2, 0, 0, on(node_of)), 1);
  holders.forget(1);
  EXPECT_EQ(holders.source_for(2, 0, 0, on(node_of)), 3);
  EXPECT_EQ(holders.source_for(1, 0, 0, on(node_of)), 0);
  EXPECT_EQ(holders.source_for(4, 0, 0, on(node_of)), 2);
}

TEST(Holders, ChainTheReadersThatShareABase) {
  const std::vector<int> node_of{0, 1, 2, 3, 4, 5};
  detail::Holders holders;
  EXPECT_EQ(holders.source_for(1, 70, 0, on(node_of)), 0);
  EXPECT_EQ(holders.source_for(2, 80, 0, on(node_of)), 0);
  EXPECT_EQ(holders.source_for(3, 70, 0, on(node_of)), 1);
  EXPECT_EQ(holders.source_for(4, 80, 0, on(node_of)), 2);
  EXPECT_EQ(holders.source_for(5, 0, 0, on(node_of)), 4);
}

}  // namespace
}  // namespace repliq::test
