#include <cmath>
#include <random>
#include <thread>

#include "lazy/fixture.hpp"
#include "support/heap.hpp"
#include "training/fixture.hpp"

namespace repliq::test {
namespace {

/// Exact in every dtype.
Doubles values_of(int replica, const NamedArray& array) {
  std::mt19937 random(std::hash<std::string>()(array.name) + replica);
  Doubles values(array.value.elements());
  for (double& value : values) value = static_cast<double>(random() % 255) / 16 - 8;
  return values;
}

enum class Memory { allocated, lent, mixed };

class Averages : public TrainingTest, public ::testing::WithParamInterface<Memory> {
 protected:
  Averages() {
    for (Contribution& part : parts) {
      const bool lends = GetParam() == Memory::lent ||
                         (GetParam() == Memory::mixed && replica_of(part.copy) % 2 == 1);
      if (lends) part.copy = lent_like(part.copy);
    }
    reset();
  }

  /// Each array that has dimensions lies in a larger one, and backwards if it has several.
  WorkingCopy lent_like(const WorkingCopy& model) {
    std::vector<NamedArray> lent;
    for (const auto& [name, array] : model.arrays()) {
      const Shape& shape = array.shape();
      const Array memory =
          shape.size() == 3
              ? zeros(array.dtype(), {shape[2], shape[1] + 1, shape[0]}, array.device())
                    .slice(1, 1, shape[1] + 1)
                    .permute({2, 1, 0})
          : shape.size() == 1
              ? zeros(array.dtype(), {shape[0] + 1}, array.device()).slice(0, 1, shape[0] + 1)
              : zeros(array.dtype(), shape, array.device());
      lent.push_back({name, memory});
    }
    return {context, lent};
  }

  void reset() {
    for (const Contribution& part : parts) {
      for (const NamedArray& array : part.copy.arrays())
        write(array.value, values_of(replica_of(part.copy), array));
      fill(part.copy["steps"], 10 * replica_of(part.copy));
    }
  }
  void weigh(const std::function<double(int)>& weight_of) {
    for (Contribution& part : parts) part.weight = weight_of(replica_of(part.copy));
  }

  /// Against a reference in f64. NCCL rounds at every step, and the host once.
  void expect_sums(const std::function<double(int)>& factor_of) {
    double reach = 0;
    double steps = 0;
    for (int replica = 0; replica < replicas; ++replica) {
      reach += 8 * factor_of(replica);
      steps += 10 * replica * factor_of(replica);
    }
    for (const Contribution& part : parts) {
      for (const NamedArray& array : part.copy.arrays()) {
        if (array.name == "steps") continue;
        Doubles expected(array.value.elements());
        for (int replica = 0; replica < replicas; ++replica) {
          for (std::size_t at = 0; const double value : values_of(replica, array))
            expected[at++] += factor_of(replica) * value;
        }
        const DType dtype = array.value.dtype();
        const int digits = dtype == DType::f64   ? 53
                           : dtype == DType::f32 ? 24
                           : dtype == DType::f16 ? 11
                                                 : 8;
        const int roundings = digits < 24 && last_device().is_host() ? 1 : replicas + 2;
        double worst = 0;
        for (std::size_t at = 0; const double value : read(array.value))
          worst = std::max(std::abs(value - expected[at++]), worst);
        EXPECT_LE(worst, 1.01 * roundings * std::ldexp(reach, -digits)) << array.name;
      }
      EXPECT_THAT(read(part.copy["steps"]), Each(::testing::DoubleNear(steps, 0.500001)));
    }
  }
  /// Also checks that all replicas have the same bits.
  std::uint64_t digest() {
    const VerifyReport report = verify(parts);
    EXPECT_THAT(report.mismatches, IsEmpty());
    EXPECT_EQ(report.replicas, replicas);
    return report.digest;
  }

  std::vector<Contribution> parts = allocate({{"long", DType::f32, {40'003}},
                                              {"bias", DType::f16, {3}},
                                              {"steps", DType::i64, {2}},
                                              {"cube", DType::f32, {13, 37, 41}},
                                              {"scalar", DType::f64, {}},
                                              {"none", DType::f32, {0}},
                                              {"halves", DType::f16, {9, 50, 81}},
                                              {"brains", DType::bf16, {35'001}},
                                              {"wide", DType::f64, {9'001}}});
};

INSTANTIATE_TEST_SUITE_P(Kinds, Averages,
                         ::testing::Values(Memory::allocated, Memory::lent, Memory::mixed));

TEST_P(Averages, MatchAReferenceAndRepeatBitForBit) {
  average(parts);
  expect_sums([&](int) { return 1.0 / replicas; });
  const std::uint64_t first = digest();
  reset();
  average(parts);
  EXPECT_EQ(digest(), first);
}

TEST_P(Averages, FollowWeightsAndIgnoreAnIdleReplica) {
  const auto batch = [&](int replica) { return replica == 1 ? 0.0 : replica + 1.0; };
  double total = 0;
  for (int replica = 0; replica < replicas; ++replica) total += batch(replica);
  weigh(batch);
  for (const Contribution& part : parts) {
    if (part.weight == 0) fill(part.copy["long"], NAN);
  }
  average(parts);
  expect_sums([&](int replica) { return batch(replica) / total; });
  digest();
  reset();
  sum(parts);
  expect_sums(batch);
  digest();
}

TEST_P(Averages, StartOnWhatIsReadyAndLeaveTheRestAlone) {
  const auto moved = [&] { return payload(context); };
  for (const Contribution& part : parts) fill(part.copy["long"], NAN);
  const std::uint64_t before = moved();
  Reduction pending = start_average(parts);
  for (const char* name : {"wide", "brains", "halves", "scalar"}) pending.ready(name);
  if (context.ranks() > 1) EXPECT_TRUE(eventually([&] { return moved() > before; }));
  EXPECT_THAT(message_of([&] { average(parts); }), HasSubstr("before the wait for start_average"));
  pending.ready("wide", last_device());
  EXPECT_THROW(pending.ready("unknown"), Error);
  for (const Contribution& part : parts) {
    const NamedArray& last = part.copy.arrays().front();
    write(last.value, values_of(replica_of(part.copy), last));
  }
  pending.wait();
  expect_sums([&](int) { return 1.0 / replicas; });
  digest();
  EXPECT_THROW(pending.wait(), Error);
}

TEST_P(Averages, TakeNoMemoryOnceWarmAndLittleBefore) {
  const auto totals = [&] {
    MemoryManager& memory = context.memory();
    std::vector<MemoryStats> all{memory.host_replica_stats(),
                                 memory.allocator({}, MemoryKind::pinned).stats()};
    for (const Device device : context.devices()) all.push_back(memory.stats(device));
    std::pair<std::uint64_t, std::size_t> requests_and_bytes;
    for (const MemoryStats& stats : all) {
      requests_and_bytes.first += stats.hits + stats.misses;
      requests_and_bytes.second += stats.live_bytes;
    }
    return requests_and_bytes;
  };
  parts = allocate({{"large", DType::f32, {4, 100, 1000}}});
  for (Contribution& part : parts)
    part.copy = GetParam() == Memory::allocated ? part.copy : lent_like(part.copy);
  const std::size_t cold = totals().second;
  average(parts);
  const auto warm = totals();
  EXPECT_LT(warm.second, cold + 750 * kibibyte);
  average(parts);
  EXPECT_EQ(totals().first, warm.first);
}

TEST_P(Averages, TakeNothingFromTheHeapOnceWarm) {
  if (!last_device().is_host()) GTEST_SKIP() << "on GPUs each event has a handle on the heap";
  if (over_tcp()) GTEST_SKIP() << "over TCP, the queues of transfers are on the heap";
  const auto step = [&] {
    ++parts.front().weight;
    average(parts);
    Reduction pending = start_sum(parts);
    pending.ready("wide");
    pending.wait();
  };
  const std::uint64_t cold = heap_allocations();
  step();
  const std::uint64_t warm = heap_allocations();
  for (int i = 0; i < 3; ++i) step();
  EXPECT_EQ(heap_allocations(), warm);
  EXPECT_GT(warm, cold);
}

using Sums = TrainingTest;

TEST_F(Sums, SpreadNanAndInfinityAndCountTiedNamesOnce) {
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    std::vector<Contribution> parts;
    for (const Device device : context.devices()) {
      const Array array = zeros(dtype, {4}, device);
      parts.push_back({{context, {{"a", array}, {"b", array}}}});
      const bool last = replica_of(parts.back().copy) == replicas - 1;
      write(array, last ? Doubles{NAN, INFINITY, -INFINITY, 1} : Doubles{1, 1, 1, 1});
    }
    sum(parts);
    EXPECT_THAT(read(parts[0].copy["b"]),
                ElementsAre(::testing::IsNan(), INFINITY, -INFINITY, replicas));
  }
}

TEST_F(Sums, WaitForEveryNameOfATiedArray) {
  std::vector<Contribution> parts;
  for (const Device device : context.devices()) {
    const Array array = zeros(DType::f32, {1}, device);
    parts.push_back({{context, {{"embedding", array}, {"head", array}}}});
  }
  Reduction pending = start_sum(parts);
  pending.ready("head");
  std::this_thread::sleep_for(20ms);
  for (const Contribution& part : parts) fill(part.copy["embedding"], 1);
  pending.ready("embedding");
  pending.wait();
  EXPECT_THAT(read(parts[0].copy["head"]), ElementsAre(replicas));
}

TEST_F(Sums, OfHalvesAreRoundedOnceToEvenOnTheHost) {
  if (!last_device().is_host() || replicas < 3) GTEST_SKIP() << "needs 3 host replicas";
  for (const auto& [dtype, big] : {std::pair(DType::bf16, 256.0), {DType::f16, 2048.0}}) {
    const auto parts = allocate({{"a", dtype, {3}}});
    for (const Contribution& part : parts) {
      const int replica = replica_of(part.copy);
      write(part.copy["a"], replica == 0   ? Doubles{big, big, big + 2}
                            : replica == 1 ? Doubles{1, 1, 1}
                                           : Doubles{replica == replicas - 1 ? 1.0 : 0.0, 0, 0});
    }
    sum(parts);
    EXPECT_THAT(read(parts[0].copy["a"]), ElementsAre(big + 2, big, big + 4));
  }
}

TEST_F(Sums, MakeNcclCallsForBytesAndNotForArrays) {
  const auto calls = [&](int arrays, std::int64_t elements) {
    std::vector<ArrayInfo> layout(arrays, {"", DType::f32, {elements}});
    for (int i = 0; i < arrays; ++i) layout[i].name = std::to_string(i);
    std::vector<Contribution> parts = allocate(layout);
    parts[0].copy = WorkingCopy(context, parts[0].copy.arrays());
    const std::uint64_t before = context.counters().nccl.transfers;
    sum(parts);
    return context.counters().nccl.transfers - before;
  };
  const std::uint64_t for_one = calls(1, 32 * kibibyte);
  if (for_one == 0) GTEST_SKIP() << "needs NCCL";
  EXPECT_EQ(for_one, 2);
  EXPECT_EQ(calls(512, 64), 2);
  EXPECT_EQ(calls(2, 32 * kibibyte), 4);
}

TEST_F(Sums, DriftIsNamedAndASoundDigestIsTheStores) {
  const auto parts = allocate({{"a", DType::f32, {5}}, {"count", DType::i32, {}}});
  Store store(context, "test");
  if (context.rank() == 0) parts[0].copy.commit(store);
  const std::uint64_t sound = store.verify().digest;
  EXPECT_EQ(verify(parts).digest, sound);
  if (replicas < 3) return;
  if (context.rank() == 0) fill(parts[0].copy["count"], 1);
  const VerifyReport report = verify(parts);
  EXPECT_THAT(report.mismatches, ElementsAre(VerifyReport::Mismatch{"count", 0, 0}));
  EXPECT_EQ(report.digest, sound);
}

}  // namespace
}  // namespace repliq::test
