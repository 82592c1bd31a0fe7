#include <atomic>
#include <bit>
#include <thread>

#include "training/fixture.hpp"

namespace {
std::atomic<std::uint64_t> control_messages = 0;
/// Those that come unannounced: how many this rank has sent, less how many it has received.
std::atomic<std::int64_t> message_balance = 0;
}  // namespace

// MPI's profiling interface lets these stand in front of the real ones. Tag 0 is for a call's
// steps, and those from 7 are for messages.
int MPI_Isend(const void* buffer, int count, MPI_Datatype type, int to, int tag, MPI_Comm ranks,
              MPI_Request* request) {
  if (tag == 0) ++control_messages;
  if (tag >= 7) ++message_balance;
  return PMPI_Isend(buffer, count, type, to, tag, ranks, request);
}

int MPI_Imrecv(void* buffer, int count, MPI_Datatype type, MPI_Message* message,
               MPI_Request* request) {
  --message_balance;
  return PMPI_Imrecv(buffer, count, type, message, request);
}

namespace repliq::test {
namespace {

TEST(Closing, LeavesNoMessageForTheNextCommunicator) {
  using std::chrono::milliseconds;
  if (over_tcp()) GTEST_SKIP() << "it counts the calls of MPI";
  NEEDS_RANKS(2);
  const std::int64_t before = message_balance;
  // Waits count as slow at once, so roll calls and their answers are on their way at each close.
  for (int round = 0; round < 10; ++round) {
    const Context brief(
        {.devices = "host", .stall_warning = milliseconds(1), .log_level = LogLevel::off});
    if (round % brief.ranks() == brief.rank()) std::this_thread::sleep_for(milliseconds(5));
  }
  std::int64_t left = message_balance - before;
  MPI_Allreduce(MPI_IN_PLACE, &left, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  EXPECT_EQ(left, 0);
}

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
