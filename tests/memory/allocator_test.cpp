#include <thread>

#include "memory/fixture.hpp"

namespace repliq::test {
namespace {

using namespace std::chrono_literals;

class Allocators : public MemoryTest {
 protected:
  void touch(std::size_t bytes) const { allocator.deallocate(allocator.allocate(bytes)); }
  /// A GPU's frees settle when its stream gets to them.
  template <class Test>
  bool eventually(Test test) const {
    for (int tries = 0; tries < 10'000 && !test(allocator.stats()); ++tries) {
      std::this_thread::sleep_for(1ms);
    }
    return test(allocator.stats());
  }
};

TEST_F(Allocators, CountHitsMissesAndBytes) {
  void* first = allocator.allocate(1000);
  void* second = allocator.allocate(1);
  allocator.deallocate(first);
  const MemoryStats stats = allocator.stats();
  EXPECT_EQ(std::pair(stats.hits, stats.misses), std::pair(1UL, 1UL));
  EXPECT_EQ(stats.live_bytes, 256);
  EXPECT_EQ(stats.peak_live_bytes, 1280);
  EXPECT_EQ(stats.cached_bytes, 2 * mebibyte - 256);
  allocator.reset_peaks();
  EXPECT_EQ(allocator.stats().peak_live_bytes, 256);
  allocator.deallocate(second);
  EXPECT_EQ(allocator.allocate(0), nullptr);
  allocator.deallocate(nullptr);
}

TEST_F(Allocators, NameADoubleFreeAndAForeignPointer) {
  auto* kept = static_cast<std::byte*>(allocator.allocate(1024));
  void* freed = allocator.allocate(1024);
  allocator.deallocate(freed);
  const Array array = memory.allocate(DType::u8, {4096}, device);
  const std::size_t live = allocator.stats().live_bytes;
  int local = 0;
  const auto refusal = [&](void* address) {
    return message_of([&] { allocator.deallocate(address); });
  };
  EXPECT_THAT(refusal(freed), AllOf(HasSubstr("double free"), HasSubstr(to_string(device))));
  EXPECT_THAT(refusal(&local), HasSubstr("foreign pointer"));
  EXPECT_THAT(refusal(kept + 256), HasSubstr("not an address that allocate returned"));
  EXPECT_THAT(refusal(array.mutable_data()), HasSubstr("not an address that allocate returned"));
  EXPECT_EQ(allocator.stats().live_bytes, live);
  allocator.deallocate(kept);
}

TEST_F(Allocators, KeepNoMoreThanTheCacheLimit) {
  allocator.set_limits({.cache_limit = mebibyte});
  std::vector<void*> blocks(8);
  for (void*& block : blocks) block = allocator.allocate(512 * kibibyte);
  for (void* block : blocks) allocator.deallocate(block);
  EXPECT_TRUE(eventually([](const MemoryStats& now) { return now.reserved_bytes <= mebibyte; }));
}

TEST_F(Allocators, GiveBackABlockAboveTheLargestCached) {
  allocator.set_limits({.largest_cached_block = 4 * mebibyte});
  touch(6 * mebibyte);
  EXPECT_TRUE(eventually([](const MemoryStats& now) { return now.reserved_bytes == 0; }));
  touch(4 * mebibyte);
  EXPECT_EQ(allocator.stats().cached_bytes, 4 * mebibyte);
}

TEST_F(Allocators, ServeMostOfTheLimitAfterAThousandOtherSizes) {
  allocator.set_limits({.memory_limit = 20 * mebibyte});
  for (std::size_t size = 1; size <= 1000; ++size) touch(size * 9001);
  touch(18 * mebibyte);
  EXPECT_LE(allocator.stats().peak_reserved_bytes, 20 * mebibyte);
}

TEST_F(Allocators, LetNoSmallTenantPinAHugeSegment) {
  allocator.set_limits({.memory_limit = 200 * mebibyte});
  touch(120 * mebibyte);
  std::vector<Array> tenants(3);
  for (Array& tenant : tenants) tenant = memory.allocate(DType::u8, {16 * mebibyte}, device);
  touch(120 * mebibyte);
  EXPECT_EQ(allocator.stats().live_bytes, 48 * mebibyte);
}

TEST_F(Allocators, TakeFromIdleWorkspacesOfAnyThreadAndFromTheSubTensorCache) {
  allocator.set_limits({.memory_limit = 16 * mebibyte});
  const WorkspaceConfig config{.initial_bytes = 12 * mebibyte,
                               .allocation = WorkspaceConfig::Allocation::strict};
  const Workspace workspace = spaces.get("idle", config);
  memory.sub_tensors(Array::borrow(&config, DType::u8, {300'000, 1}, device, {0, 0}), {1});
  std::jthread([&] { touch(16 * mebibyte); }).join();
  EXPECT_EQ(workspace.stats().reserved_bytes, 0);
  EXPECT_EQ(memory.sub_tensor_cache_stats(device).bytes, 0);

  const WorkspaceScope scope = workspace.open();
  EXPECT_EQ(workspace.stats().reserved_bytes, 12 * mebibyte);
  EXPECT_THAT(message_of<OutOfMemory>([&] { touch(5 * mebibyte); }),
              AllOf(HasSubstr("asked for 5.0 MiB with 12.0 MiB live, 0 B pending and "),
                    HasSubstr("cached, largest free block "), HasSubstr("limit 16.0 MiB")));
  EXPECT_EQ(allocator.stats().live_bytes, 12 * mebibyte);
}

TEST_F(Allocators, KeepPreallocatedMemoryThroughAReclaimButNotAPurge) {
  allocator.preallocate(40 * mebibyte);
  touch(mebibyte);
  touch(39 * mebibyte);
  memory.reclaim();
  EXPECT_EQ(allocator.stats().misses, 1);
  EXPECT_EQ(allocator.stats().reserved_bytes, 40 * mebibyte);
  EXPECT_EQ(allocator.stats().peak_live_bytes, 39 * mebibyte);
  allocator.trim(36 * mebibyte);
  EXPECT_LE(allocator.stats().reserved_bytes, 36 * mebibyte);
  memory.purge();
  EXPECT_EQ(allocator.stats().reserved_bytes, 0);
}

TEST_F(Allocators, ReclaimOnEveryNthCallOutsideTheWindow) {
  EXPECT_EQ(memory.average_loop_time(), 0ns);
  EXPECT_FALSE(memory.reclaim_occasionally());
  memory.set_reclaim_policy({.every = 3, .window = 0ms});
  EXPECT_EQ(memory.reclaim_policy().every, 3);
  std::vector<std::size_t> reserved;
  for (int call = 2; call <= 6; ++call) {
    touch(1);
    std::this_thread::sleep_for(2ms);
    EXPECT_EQ(memory.reclaim_occasionally(), call % 3 == 0);
    reserved.push_back(allocator.stats().reserved_bytes / mebibyte);
  }
  EXPECT_THAT(reserved, ElementsAre(2, 0, 2, 2, 0));
  EXPECT_GE(memory.average_loop_time(), 2ms);
  memory.set_reclaim_policy({.every = 1, .window = std::chrono::milliseconds::max()});
  EXPECT_FALSE(memory.reclaim_occasionally());
  EXPECT_THAT(message_of([&] { memory.set_reclaim_policy({.period = -1ms}); }),
              HasSubstr("negative"));
}

TEST_F(Allocators, ReclaimPeriodically) {
  memory.set_reclaim_policy({.period = 1ms});
  touch(1);
  EXPECT_TRUE(eventually([](const MemoryStats& now) { return now.reserved_bytes == 0; }));
  memory.set_reclaim_policy({});
  touch(1);
  std::this_thread::sleep_for(20ms);
  EXPECT_EQ(allocator.stats().reserved_bytes, 2 * mebibyte);
}

TEST_F(Allocators, ServeStandardContainers) {
  for (const MemoryKind kind : {MemoryKind::host, MemoryKind::pinned}) {
    const Allocator host = memory.allocator(device, kind);
    HostResource resource(host);
    {
      const std::pmr::vector<int> values(1000, 7, &resource);
      EXPECT_EQ(host.stats().live_bytes, 4096);
      void* page = resource.allocate(10, 4096);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(page) % 4096, 0);
      resource.deallocate(page, 10, 4096);
    }
    EXPECT_EQ(host.stats().live_bytes, 0);
    EXPECT_TRUE(resource == HostResource(host));
  }
  if (!device.is_host()) {
    EXPECT_THAT(message_of([&] { const HostResource resource(allocator); }), HasSubstr("cuda"));
  }
}

TEST(AllocatorModes, CacheWhatTheySay) {
  for (const auto mode :
       {AllocatorMode::direct, AllocatorMode::cache_host, AllocatorMode::cache_all}) {
    Context context({.allocator = mode});
    const Device device = context.device(0);
    for (const MemoryKind kind : {MemoryKind::device, MemoryKind::pinned}) {
      const Allocator allocator = context.memory().allocator(device, kind);
      for (int i = 0; i < 3; ++i) allocator.deallocate(allocator.allocate(100));
      const bool on_gpu = kind == MemoryKind::device && !device.is_host();
      const bool cached = on_gpu ? mode == AllocatorMode::cache_all : mode != AllocatorMode::direct;
      EXPECT_EQ(allocator.stats().misses, cached ? 1 : 3);
      EXPECT_EQ(allocator.stats().cached_bytes > 0, cached);
    }
  }
}

TEST(AllocatorOptions, KeepTheHostsAndTheGpusCacheLimitsApart) {
  const Context context({.cache_limit = 1, .host_cache_limit = 2, .preallocate = 0});
  const Device device = context.device(0);
  EXPECT_EQ(context.memory().allocator(device).limits().cache_limit, device.is_host() ? 2 : 1);
  EXPECT_EQ(context.memory().allocator(device, MemoryKind::pinned).limits().cache_limit, 2);
  EXPECT_EQ(Context({.preallocate = 4 * mebibyte}).memory().stats(device).cached_bytes,
            4 * mebibyte);
}

}  // namespace
}  // namespace repliq::test
