#include <algorithm>
#include <mutex>
#include <thread>

#include "support/job.hpp"

namespace repliq::test {
namespace {

using namespace std::chrono_literals;
using ::testing::StartsWith;

class Logs : public ::testing::Test {
 protected:
  Options options() {
    return {.timeout = 30s,
            .stall_warning = 200ms,
            .log_level = LogLevel::info,
            .logger = [this](const LogLine& line) {
              const std::lock_guard lock(mutex);
              EXPECT_EQ(line.rank, world_rank());
              device = line.device;
              (line.level == LogLevel::warn ? warnings : others).emplace_back(line.message);
            }};
  }

  std::mutex mutex;
  std::string device;
  std::vector<std::string> warnings;
  std::vector<std::string> others;
};

TEST_F(Logs, GoToTheApplicationsLoggerWithRankAndDevice) {
  const Context context(options());
  EXPECT_THAT(others, Contains(StartsWith("started on ")));
  const Device first = context.device(0);
  EXPECT_THAT(device,
              StartsWith(first.is_host() ? "host" : "cuda:" + std::to_string(first.ordinal())));
}

TEST_F(Logs, ThatThrowDoNoHarm) {
  Context context({.log_level = LogLevel::debug, .logger = [](const LogLine&) { throw 1; }});
  EXPECT_EQ(Store(context, "test").sync().version, 0);
}

TEST_F(Logs, NameASlowRankOnceForTheJobAndItIsNoError) {
  NEEDS_RANKS(2);
  Context context(options());
  Store store(context, "test");
  const Floats values{1, 2};
  barrier();
  warnings.clear();
  if (context.rank() == 0) std::this_thread::sleep_for(1500ms);
  store.broadcast({{"w", Array::borrow(values)}, {"b", Array::borrow(values)}}, 0);
  EXPECT_TRUE(holds(context, store, "w", values));
  if (context.rank() != 1) return;
  EXPECT_THAT(warnings,
              Contains(AllOf(StartsWith("broadcast from rank 0 on store \"test\" (#1) has waited"),
                             HasSubstr("(array \"w\" and 1 more): no answer from rank 0 (on "),
                             HasSubstr("it fails at 30 s"))));
  EXPECT_THAT(warnings, Contains(HasSubstr("went on after")));
  EXPECT_LE(std::ranges::count_if(warnings, [](auto& line) { return line.ends_with("30 s"); }), 6);
}

using Counting = JobTest;

TEST_F(Counting, GivesTimeToTheTransportsThatMovedBytes) {
  const Bytes values = pattern(4 * mebibyte, 1);
  const auto start = std::chrono::steady_clock::now();
  store.broadcast({{"w", Array::borrow(values)}}, 0);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  const Counters counters = context.counters();
  std::uint64_t received = 0;
  for (const TransportCounters& transport :
       {network(counters), counters.nccl, counters.shared_memory, counters.exported_memory}) {
    EXPECT_EQ(transport.seconds > 0, both_ways(transport) > 0);
    EXPECT_LE(transport.seconds, took.count());
    received += transport.bytes_received;
  }
  EXPECT_EQ(received, context.rank() == 0 ? 0 : values.size());
}

}  // namespace
}  // namespace repliq::test
