#include "support/job.hpp"

namespace repliq::test {
namespace {

using WarmLoop = JobTest;

TEST_F(WarmLoop, OfUpdatesAndWorkspaceCyclesTakesNothingFromTheSystem) {
  MemoryManager& memory = context.memory();
  const auto misses = [&] {
    std::uint64_t total = memory.host_replica_stats().misses + memory.stats({}).misses +
                          memory.allocator({}, MemoryKind::pinned).stats().misses;
    for (const Device device : context.devices()) total += memory.stats(device).misses;
    return total;
  };
  const auto step = [&](float value) {
    const WorkspaceScope scope = context.workspaces().open("step");
    const Array large = scope.allocate(DType::f32, {mebibyte});
    memory.fill(large, value);
    if (is_writer()) {
      store.set("large", large);
      store.set("small", large.slice(0, 0, 10));
    }
    store.sync();
    EXPECT_TRUE(holds("small", Floats(10, value)));
    // A writer that runs ahead of a reader needs one block more, the first time that it does.
    barrier();
  };
  // Small blocks move among the holes that large ones leave, for a few steps.
  for (int i = 0; i < 8; ++i) step(1);
  const std::uint64_t warm = misses();
  EXPECT_GT(warm, 0);
  for (int i = 0; i < 12; ++i) step(static_cast<float>(i));
  EXPECT_EQ(misses(), warm);
}

}  // namespace
}  // namespace repliq::test
