#include <atomic>
#include <random>
#include <thread>

#include "memory/fixture.hpp"

namespace repliq::test {
namespace {

using namespace std::chrono_literals;

class Threads : public MemoryTest {
 protected:
  Threads() : MemoryTest({.sub_tensor_cache = 8 * kibibyte, .reclaim_period = 1ms}) {}

  /// Runs `work` on four threads, with a seed each, while this one purges.
  void together(const std::function<void(std::mt19937&)>& work) {
    std::atomic<int> running = 4;
    std::vector<std::jthread> threads(4);
    for (unsigned seed = 0; seed < threads.size(); ++seed) {
      threads[seed] = std::jthread([&, seed] {
        std::mt19937 random(seed);
        for (int round = 0; round < (device.is_host() ? 300 : 30); ++round) work(random);
        --running;
      });
    }
    for (; running > 0; std::this_thread::sleep_for(500us)) memory.purge();
  }
};

TEST_F(Threads, ShareAnAllocator) {
  together([&](std::mt19937& random) {
    const std::int64_t count = 1 + random() % 5000;
    const auto value = static_cast<float>(random() % 1000);
    void* raw = allocator.allocate(4 * count);
    const Array first = Array::borrow(raw, DType::f32, {count}, device);
    memory.fill(first, value);
    const Array second = memory.clone(first, device);
    allocator.deallocate(raw);
    EXPECT_TRUE(read(second) == Floats(count, value));
    memory.reclaim_occasionally();
  });
  EXPECT_EQ(allocator.stats().live_bytes, 0);
}

TEST_F(Threads, HaveWorkspacesOfTheirOwn) {
  together([&](std::mt19937& random) {
    const WorkspaceScope outer =
        spaces.open("outer", {.spill = WorkspaceConfig::Spill::reallocate});
    const auto value = static_cast<float>(random() % 1000);
    WorkspaceScope inner = spaces.open("inner");
    inner.allocate(random() % 9000);
    const Array kept = spaces.leverage(scalar(value));
    inner.close();
    EXPECT_THAT(read(kept), ElementsAre(value));
  });
  EXPECT_EQ(allocator.stats().live_bytes, 0);
}

TEST_F(Threads, ShareTheSubTensorCache) {
  together([&](std::mt19937& random) {
    const std::int64_t width = 1 + random() % 20;
    const SubTensors rows =
        memory.sub_tensors(Array::borrow(this, DType::u8, {3, width}, device), {1});
    EXPECT_THAT(read<std::int64_t>(rows.device_offsets), ElementsAre(0, width, 2 * width));
  });
  memory.purge();
  EXPECT_EQ(allocator.stats().live_bytes, 0);
}

}  // namespace
}  // namespace repliq::test
