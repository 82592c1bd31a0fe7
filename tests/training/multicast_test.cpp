#include "training/fixture.hpp"

namespace repliq::test {
namespace {

using enum MulticastRole;

class Multicasts : public TrainingTest {
 protected:
  /// Random bits, which include NaNs of every kind. Seed 0 gives those that the sources share.
  static Bytes bytes_of(int seed, const Array& array) {
    return pattern(array.bytes(), seed + array.bytes());
  }
  int seed_of(const WorkingCopy& copy, MulticastRole role) const {
    return role == source && copy.device().index() == 0 ? 0 : 1 + replica_of(copy);
  }
  void scramble(const std::vector<Contribution>& parts, MulticastRole role) {
    for (const Contribution& part : parts) {
      for (const auto& [name, array] : part.copy.arrays()) {
        Bytes bytes = bytes_of(seed_of(part.copy, role), array);
        context.memory().copy(array, Array::borrow(bytes.data(), array.dtype(), array.shape()));
      }
    }
  }
  void expect_result(const std::vector<Contribution>& parts, MulticastRole role) {
    for (const Contribution& part : parts) {
      const int seed = role == target ? 0 : seed_of(part.copy, role);
      for (const auto& [name, array] : part.copy.arrays())
        EXPECT_TRUE(read_back(context, array) == bytes_of(seed, array)) << name;
    }
  }
  MulticastRole last_is_target() const { return context.rank() == last_rank() ? target : source; }
};

TEST_F(Multicasts, WriteTheTargetsAndNoOtherReplicaWhateverTheRoles) {
  const std::vector<Contribution> parts = assorted_copies();
  // Each digit of `code`, in base 3, is the role of a rank.
  const int deciding_ranks = std::min(context.ranks(), 3);
  for (int code = 0; code < std::pow(3, deciding_ranks); ++code) {
    const auto role =
        static_cast<MulticastRole>(code / static_cast<int>(std::pow(3, context.rank() % 3)) % 3);
    scramble(parts, role);
    if (sum_over_ranks(role == source ? 1 : 0) == 0) {
      EXPECT_EQ(message_of<AgreedError>([&] { multicast(parts, role); }), "no rank is a source");
      expect_result(parts, bystander);
      continue;
    }
    code % 2 == 0 ? multicast(parts, role) : start_multicast(parts, role).wait();
    expect_result(parts, role);
  }
}

TEST_F(Multicasts, TakeAnEqualShareFromEachSource) {
  NEEDS_RANKS(3);
  const auto parts = allocate({{"rank", DType::f32, {1024 * kibibyte}}});
  for (const Contribution& part : parts) fill(part.copy["rank"], context.rank());
  multicast(parts, last_is_target());
  if (last_is_target() != target) return;
  const Doubles origins = read(parts.back().copy["rank"]);
  const auto share = static_cast<double>(origins.size()) / last_rank();
  for (int rank = 0; rank < last_rank(); ++rank)
    EXPECT_NEAR(static_cast<double>(std::ranges::count(origins, rank)), share, share / 20);
}

TEST_F(Multicasts, RunAheadOfLaterCallsWhicheverRankWaitsFirst) {
  NEEDS_RANKS(2);
  const MulticastRole role = last_is_target();
  const auto first = allocate({{"w", DType::f32, {500'000}}});
  const auto second = allocate({{"v", DType::f32, {300'000}}});
  const auto gradients = allocate({{"g", DType::f32, {100'000}}});
  for (const Contribution& part : gradients) fill(part.copy["g"], 1);
  scramble(first, role);
  scramble(second, role);
  Multicast earlier = start_multicast(first, role);
  Multicast later = start_multicast(second, role);
  if (context.rank() == 0) later.wait();
  start_sum(gradients).wait();
  EXPECT_THAT(read(gradients[0].copy["g"]), Each(replicas));
  expect_result(second, role);
  earlier.wait();
  earlier.wait();
  expect_result(first, role);
}

TEST_F(Multicasts, KeepAWorkingCopyBusyUntilEveryCallOnItHasEnded) {
  auto parts = allocate({{"w", DType::f32, {100'000}}});
  const auto refusal = HasSubstr("before the wait for its reduction or multicast");
  Multicast pending = start_multicast(parts, source);
  multicast(parts, source);
  EXPECT_THAT(message_of([&] { parts[0].copy.zero(); }), refusal);
  Reduction later = start_average(parts);
  std::thread([&] { pending.wait(); }).join();
  EXPECT_THAT(message_of([&] { parts[0].copy.zero(); }), refusal);
  later.wait();
  parts[0].copy.zero();
}

TEST_F(Multicasts, RefuseWorkingCopiesThatDifferWithNothingWritten) {
  NEEDS_RANKS(2);
  const auto parts = allocate({{"w", DType::f32, {last_is_target() == target ? 7 : 8}}});
  scramble(parts, bystander);
  EXPECT_THAT(message_of<AgreedError>([&] { start_multicast(parts, last_is_target()).wait(); }),
              HasSubstr("working copies differ at array 0"));
  expect_result(parts, bystander);
  EXPECT_TRUE(parts[0].copy.valid());
}

}  // namespace
}  // namespace repliq::test
