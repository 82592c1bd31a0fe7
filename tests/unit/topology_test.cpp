#include "group/topology.hpp"

#include "core/ranges.hpp"
#include "group/device_choice.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::Route;
using detail::Topology;

TEST(Topology, ReachesEveryHolderAndEntersEachNodeOnce) {
  // Ranks dealt round-robin over 5 nodes. On node 0 none can share memory, and on node 1 only some.
  std::vector<int> node_of;
  std::vector<int> domain_of;
  for (int rank = 0; rank < 20; ++rank) {
    node_of.push_back(rank % 5);
    domain_of.push_back(rank % 5 == 0 || rank == 16 ? rank : rank % 5);
  }
  const Topology topology(node_of, domain_of);
  EXPECT_THAT(topology.companions(6), ElementsAre(1, 11));

  for (int root = 0; root < 20; ++root) {
    for (const std::size_t chunks : {1, 1000}) {
      std::vector<int> reached{root};
      std::vector<int> entries(5);
      for (std::size_t next = 0; next < reached.size(); ++next) {
        const int rank = reached[next];
        int leaving = 0;
        for (const int child : topology.route(rank, root, chunks).children) {
          ASSERT_EQ(topology.route(child, root, chunks).parent, rank);
          ASSERT_EQ(topology.holder(child, root), child);
          reached.push_back(child);
          if (node_of[child] != node_of[rank]) ++entries[node_of[child]], ++leaving;
        }
        EXPECT_LE(leaving, chunks == 1 ? 2 : 1);
      }
      EXPECT_EQ(reached.size(), topology.domains());
      entries[node_of[root]] += 1;
      EXPECT_THAT(entries, Each(1));
    }
  }
}

TEST(DeviceChoice, RanksShareOutTheGpus) {
  EXPECT_THAT(detail::share_out_gpus(4, 1, 0), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(detail::share_out_gpus(8, 4, 3), ElementsAre(6, 7));
  EXPECT_THAT(detail::share_out_gpus(4, 3, 1), ElementsAre(1));
  EXPECT_THAT(detail::share_out_gpus(4, 3, 2), ElementsAre(2, 3));
  EXPECT_THAT(detail::share_out_gpus(2, 5, 3), ElementsAre(1));
}

TEST(RankList, RunsAreShortened) {
  EXPECT_EQ(detail::name_ranks(std::vector{2}), "rank 2");
  EXPECT_EQ(detail::name_ranks(std::vector{0, 1, 2, 5, 7, 8}), "ranks 0-2, 5, 7-8");
}

}  // namespace
}  // namespace repliq::test
