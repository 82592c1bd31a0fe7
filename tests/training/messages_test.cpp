#include <atomic>
#include <bit>

#include "training/fixture.hpp"

namespace {
std::atomic<std::uint64_t> control_messages = 0;
}  // namespace

// MPI's profiling interface lets this stand in front of the real one. Tag 0 is for a call's steps.
int MPI_Isend(const void* buffer, int count, MPI_Datatype type, int to, int tag, MPI_Comm ranks,
              MPI_Request* request) {
  if (tag == 0) ++control_messages;
  return PMPI_Isend(buffer, count, type, to, tag, ranks, request);
}

namespace repliq::test {
namespace {

using Plans = TrainingTest;

TEST_F(Plans, AreExchangedOnlyWhenSomeRanksOfferChanges) {
  if (over_tcp()) GTEST_SKIP() << "it counts the calls of MPI";
  NEEDS_RANKS(2);
  std::vector<Contribution> first = allocate({{"a", DType::f32, {100'000}}});
  const std::vector<Contribution> second = allocate({{"b", DType::f32, {1}}});
  const auto messages_of = [](const auto& call) {
    const std::uint64_t before = control_messages;
    call();
    return control_messages - before;
  };
  const std::uint64_t cold = messages_of([&] { average(first); });
  average(second);
  start_average(first).wait();

  // One agreement opens a call, and one may close it. Each takes about log2(ranks) messages.
  const std::uint64_t most = 2 * std::bit_width(static_cast<unsigned>(context.ranks() - 1));
  const std::uint64_t warm = messages_of([&] { average(first); });
  EXPECT_THAT(warm, AllOf(::testing::Le(most), ::testing::Lt(cold), ::testing::Gt(0)));
  EXPECT_EQ(messages_of([&] { average(second); }), warm);
  EXPECT_EQ(messages_of([&] { start_average(first).wait(); }), most);

  for (Contribution& part : first) {
    fill(part.copy["a"], context.rank() == last_rank() ? 7 : 3);
    if (context.rank() != last_rank()) part.weight = 0;
  }
  EXPECT_EQ(messages_of([&] { average(first); }), cold);
  EXPECT_THAT(read(first[0].copy["a"]), Each(::testing::DoubleNear(7, 1e-5)));
}

TEST_F(Plans, ThatAreWarmAreNotTakenForEachOther) {
  NEEDS_RANKS(2);
  const auto first = allocate({{"a", DType::f32, {8}}});
  const auto second = allocate({{"b", DType::f32, {8}}});
  average(first);
  average(second);
  EXPECT_THAT(message_of<AgreedError>([&] { average(context.rank() == 0 ? first : second); }),
              HasSubstr("has \"b\" as F32[8], and device 0 of rank 0 has \"a\""));
  average(second);
}

}  // namespace
}  // namespace repliq::test
