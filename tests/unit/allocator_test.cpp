#include <atomic>
#include <random>

#include "device/host/pages.hpp"
#include "memory/caching_allocator.hpp"
#include "memory/shared_arena.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::AllocatorSetup;
using detail::Block;
using detail::CachingAllocator;

std::shared_ptr<CachingAllocator> host_allocator(std::size_t limit = SIZE_MAX) {
  return std::make_shared<CachingAllocator>(
      AllocatorSetup{"the host", detail::make_host_pages(), {limit}});
}

struct ManualEvent final : detail::Completion {
  bool done() const override { return happened; }
  void wait() const override { happened = true; }
  mutable std::atomic<bool> happened = false;
};

TEST(Allocator, PicksTheBestFitAndMergesNeighbours) {
  const auto allocator = host_allocator();
  std::vector<Block> blocks;
  for (const std::size_t bytes : {8192, 256, 2048, 256, 4096, 256}) {
    blocks.push_back(allocator->allocate(bytes));
  }
  const std::byte* first = blocks[0].data();
  const std::byte* smallest_gap = blocks[2].data();
  for (const int index : {0, 2, 4}) blocks[index] = {};
  EXPECT_EQ(allocator->allocate(1500).data(), smallest_gap);
  blocks[1] = {};
  EXPECT_EQ(allocator->allocate(8192 + 256 + 2048).data(), first);
  EXPECT_EQ(allocator->stats().misses, 1);
}

TEST(Allocator, WithholdsABlockUntilItsEvent) {
  const auto allocator = host_allocator();
  const auto event = std::make_shared<ManualEvent>();
  Block block = allocator->allocate(mebibyte);
  const std::byte* address = block.data();
  block.hold_until(event);
  block = {};
  EXPECT_EQ(allocator->stats().pending_bytes, mebibyte);
  EXPECT_NE(allocator->allocate(mebibyte).data(), address);
  event->happened = true;
  EXPECT_EQ(allocator->allocate(2 * mebibyte).data(), address);
}

TEST(Allocator, WaitsAndTrimsBeforeGivingUp) {
  const auto allocator = host_allocator(8 * mebibyte);
  Block low = allocator->allocate(2 * mebibyte);
  const Block middle = allocator->allocate(2 * mebibyte);
  allocator->allocate(4 * mebibyte).hold_until(std::make_shared<ManualEvent>());
  low = {};
  const Block rest = allocator->allocate(6 * mebibyte);
  EXPECT_EQ(allocator->stats().peak_reserved_bytes, 8 * mebibyte);
  EXPECT_THAT(message_of<OutOfMemory>([&] { allocator->allocate(1); }),
              AllOf(HasSubstr("asked for 1 B with 8.0 MiB live"), HasSubstr("limit 8.0 MiB")));
}

TEST(Allocator, RefusesMoreThanTheMachineHas) {
  const auto allocator = host_allocator();
  EXPECT_THROW(allocator->allocate(SIZE_MAX), OutOfMemory);
  EXPECT_THROW(
      allocator->allocate(detail::growable_range_bytes(1) * 3 / 4 + detail::available_host_bytes()),
      OutOfMemory);
  EXPECT_EQ(allocator->stats().reserved_bytes, 0);
}

/// Segments that cannot grow, as from cudaMalloc.
class Segments final : public detail::Upstream {
  std::span<std::byte> reserve() override { return {}; }
  std::size_t granularity() const override { return 2 * mebibyte; }
  std::byte* map(std::byte* at, std::size_t bytes) override { return inner_->map(at, bytes); }
  void unmap(std::byte* at, std::size_t bytes) noexcept override { inner_->unmap(at, bytes); }

  std::unique_ptr<Upstream> inner_ = detail::make_host_malloc();
};

/// Runs random requests against a plain map of the blocks that must not be handed out.
void compare_with_model(AllocatorSetup setup, unsigned seed) {
  const auto allocator = std::make_shared<CachingAllocator>(std::move(setup));
  std::mt19937 random(seed);
  std::map<std::byte*, Block> live;
  std::map<std::byte*, std::size_t> taken;
  std::vector<std::byte*> held;
  auto event = std::make_shared<ManualEvent>();
  MemoryStats model;
  for (int step = 0; step < 5000; ++step) {
    if (live.size() > random() % 200) {
      auto victim = live.extract(std::next(live.begin(), static_cast<int>(random() % live.size())));
      model.live_bytes -= victim.mapped().size();
      if (random() % 8 == 0) {
        victim.mapped().hold_until(event);
        model.pending_bytes += victim.mapped().size();
        held.push_back(victim.key());
      } else {
        taken.erase(victim.key());
      }
    } else {
      Block block = allocator->allocate(1 + random() % (std::size_t{1} << (random() % 27)));
      block.bytes().front() = block.bytes().back() = std::byte{1};
      const auto above = taken.lower_bound(block.data());
      ASSERT_TRUE(above == taken.end() || block.data() + block.size() <= above->first);
      ASSERT_TRUE(above == taken.begin() ||
                  std::prev(above)->first + std::prev(above)->second <= block.data());
      model.peak_live_bytes = std::max(model.peak_live_bytes, model.live_bytes += block.size());
      ++model.hits;
      taken.emplace(block.data(), block.size());
      live.emplace(block.data(), std::move(block));
    }
    if (random() % 100 == 0) {
      std::exchange(event, std::make_shared<ManualEvent>())->happened = true;
      for (std::byte* address : std::exchange(held, {})) taken.erase(address);
      model.pending_bytes = 0;
    }
    if (random() % 300 == 0) allocator->trim(random() % (64 * mebibyte));
    const MemoryStats stats = allocator->stats();
    ASSERT_EQ(std::tuple(stats.live_bytes, stats.pending_bytes, stats.peak_live_bytes,
                         stats.hits + stats.misses),
              std::tie(model.live_bytes, model.pending_bytes, model.peak_live_bytes, model.hits));
    ASSERT_GE(stats.reserved_bytes, stats.live_bytes + stats.pending_bytes);
  }
  live.clear();
  event->happened = true;
  allocator->purge();
  EXPECT_EQ(allocator->stats().reserved_bytes, 0);
}

TEST(Allocator, NeverOverlapsBlocksAndItsCountersAddUp) {
  const MemoryLimits tight{.cache_limit = 16 * mebibyte, .largest_cached_block = 8 * mebibyte};
  compare_with_model({"growable", detail::make_host_pages()}, 1);
  compare_with_model({"growable", detail::make_host_pages(), tight}, 2);
  compare_with_model({"segments", std::make_unique<Segments>()}, 3);
  compare_with_model({"segments", std::make_unique<Segments>(), tight}, 4);
  compare_with_model({"direct", detail::make_host_malloc(), {}, true}, 5);
}

TEST(SharedArena, ReusesABlockOnlyWhenEveryBorrowerHasLetGo) {
  const auto owner = detail::SharedArena::create(2);
  const auto reader = detail::SharedArena::open(detail::Descriptor(dup(owner->descriptor())));
  const auto allocator =
      std::make_shared<CachingAllocator>(AllocatorSetup{"an arena", owner->upstream(2)});
  Block block = allocator->allocate(4096);
  std::byte* address = block.data();
  *address = std::byte{42};
  auto first = reader->borrow(owner->offset_of(address), 4096);
  auto second = reader->borrow(owner->offset_of(address), 4096);
  block.hold_until(owner->returned(address));
  block = {};

  first = nullptr;
  allocator->purge();
  EXPECT_NE(allocator->allocate(4096).data(), address);
  EXPECT_EQ(*second, std::byte{42});
  second = nullptr;
  EXPECT_EQ(allocator->allocate(4096).data(), address);
  EXPECT_THROW(reader->borrow(SIZE_MAX - 1, 4), Error);
}

}  // namespace
}  // namespace repliq::test
