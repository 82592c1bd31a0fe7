#include <map>

#include "gpu/streams.hpp"
#include "sim/control.hpp"

// The simulator gives no speed, but it can count what would be slow on hardware.
namespace repliq::test {
namespace {

using Counts = std::map<std::string, std::uint64_t>;

enum class Way { allocated, lent, strided, marked };

class StepCosts : public ::testing::TestWithParam<Way> {
 protected:
  static constexpr std::int64_t elements = 1 << 18;

  static Counts calls_so_far() {
    Counts counts;
    for (const char* function :
         {"cudaLaunchKernel", "cudaEventRecord", "cudaStreamWaitEvent", "ncclAllReduce",
          "cudaMemcpyAsync", "cudaEventSynchronize", "cudaStreamSynchronize",
          "cudaDeviceSynchronize", "cudaMalloc", "cuMemCreate", "cudaHostAlloc"})
      counts[function] = sim::calls(function);
    return counts;
  }

  /// The calls of a warm step on 1 MiB in that many tensors, during which the GPU does nothing.
  Counts cost_of_a_step(std::int64_t tensors) {
    const Array memory =
        context.memory().allocate(DType::f32, {tensors, 2, elements / tensors / 2},
                                  context.device(0), stream.get(), {.zeroed = true});
    std::vector<NamedArray> arrays;
    for (std::int64_t index = 0; index < tensors; ++index) {
      const Array array = memory.select(0, tensors - 1 - index);
      arrays.push_back(
          {std::to_string(index), GetParam() == Way::strided ? array.transpose() : array});
    }
    const WorkingCopy lent(context, arrays);
    const WorkingCopy copy =
        GetParam() == Way::lent || GetParam() == Way::strided ? lent : lent.zeros_like();
    const auto step = [&] {
      if (GetParam() != Way::marked) return average(copy, 1, stream.get());
      Reduction pending = start_average({{copy, 1, stream.get()}});
      for (std::int64_t index = tensors; index-- > 0;) pending.ready(arrays[index].name);
      pending.wait();
    };
    step();
    context.synchronize();

    stream.stall();
    const MemoryStats warm = context.memory().stats(context.device(0));
    const Counts before = calls_so_far();
    step();
    Counts counts = calls_so_far();
    for (auto& [function, count] : counts) count -= before.at(function);
    const MemoryStats after = context.memory().stats(context.device(0));
    EXPECT_EQ(after.hits + after.misses, warm.hits + warm.misses);
    EXPECT_TRUE(stream.stalled()) << "the host has waited for the GPU";
    stream.finish();
    context.synchronize();
    return counts;
  }

  Context context{{.bucket_bytes = 256 * kibibyte}};
  UserStream stream{context, context.device(0)};
};

INSTANTIATE_TEST_SUITE_P(Ways, StepCosts,
                         ::testing::Values(Way::allocated, Way::lent, Way::strided, Way::marked));

TEST_P(StepCosts, GrowWithBucketsAndNotWithTensors) {
  const std::uint64_t buckets = GetParam() == Way::marked ? 16 : 4;
  const bool is_lent = GetParam() == Way::lent || GetParam() == Way::strided;
  for (const std::int64_t tensors : {1, 1024}) {
    Counts counts = cost_of_a_step(tensors);
    const auto take = [&](const char* function) { return std::exchange(counts[function], 0); };
    EXPECT_EQ(take("ncclAllReduce"), buckets);
    EXPECT_EQ(take("cudaLaunchKernel"), is_lent ? 2 * buckets : buckets);
    EXPECT_LE(take("cudaEventRecord"), 4 * buckets + 1);
    EXPECT_LE(take("cudaStreamWaitEvent"), 4 * buckets + 1);
    EXPECT_THAT(counts, Each(::testing::Pair(::testing::_, 0))) << tensors << " tensors";
  }
}

}  // namespace
}  // namespace repliq::test
