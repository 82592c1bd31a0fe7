#include "training/fixture.hpp"

namespace repliq::test {
namespace {

class CopyBroadcasts : public TrainingTest {
 protected:
  static Bytes bytes_of(int replica, const Array& array) {
    return pattern(array.bytes(), replica + array.bytes());
  }
  /// Random bits, which include NaNs of every kind.
  void scramble(const std::vector<Contribution>& parts) {
    for (const Contribution& part : parts) {
      for (const auto& [name, array] : part.copy.arrays()) {
        Bytes bytes = bytes_of(replica_of(part.copy), array);
        context.memory().copy(array, Array::borrow(bytes.data(), array.dtype(), array.shape()));
      }
    }
  }
};

TEST_F(CopyBroadcasts, GiveEveryDtypeTheRootsBitsFromEachRank) {
  const std::vector<Contribution> parts = assorted_copies();
  for (int root = 0; root < context.ranks(); ++root) {
    const auto source =
        static_cast<int>(sum_over_ranks(context.rank() == root ? first_replica : 0));
    scramble(parts);
    broadcast(parts, root);
    for (const Contribution& part : parts) {
      for (const auto& [name, array] : part.copy.arrays())
        EXPECT_TRUE(read_back(context, array) == bytes_of(source, array)) << name;
    }
  }
}

TEST_F(CopyBroadcasts, CoverViewsThatOverlapWithGaps) {
  std::vector<Contribution> parts;
  for (const Device device : context.devices()) {
    const Array memory = zeros(DType::f32, {3, 4}, device);
    parts.push_back(
        {{context, {{"left", memory.slice(1, 0, 2)}, {"right", memory.slice(1, 1, 4)}}}});
    fill(memory, 5 + replica_of(parts.back().copy));
  }
  broadcast(parts);
  for (const char* name : {"left", "right"}) EXPECT_THAT(read(parts.back().copy[name]), Each(5));
}

TEST_F(CopyBroadcasts, RefuseARootThatIsNoRankOrNotEveryRanks) {
  const auto parts = allocate({{"w", DType::f32, {1}}});
  EXPECT_THAT(message_of<AgreedError>([&] { broadcast(parts, context.ranks()); }),
              HasSubstr("the root cannot be rank"));
  if (context.ranks() == 1) return;
  EXPECT_THAT(message_of<AgreedError>([&] { broadcast(parts, context.rank()); }),
              HasSubstr("rank 1 in broadcast of working copies from rank 1"));
}

}  // namespace
}  // namespace repliq::test
