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

TEST(Allocator, NeverOverlapsBlocksAndItsCountersAddUp) {
  const auto allocator = host_allocator();
  std::mt19937 random(7);
  std::map<std::byte*, Block> live;
  std::size_t live_bytes = 0;
  for (int step = 0; step < 20'000; ++step) {
    if (live.size() > random() % 200) {
      const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
      live_bytes -= victim->second.size();
      live.erase(victim);
    } else {
      Block block = allocator->allocate(1 + random() % (std::size_t{1} << (random() % 23)));
      block.bytes().front() = block.bytes().back() = std::byte{1};
      const auto above = live.lower_bound(block.data());
      ASSERT_TRUE(above == live.end() || block.data() + block.size() <= above->first);
      ASSERT_TRUE(above == live.begin() ||
                  std::prev(above)->first + std::prev(above)->second.size() <= block.data());
      live_bytes += block.size();
      live.emplace(block.data(), std::move(block));
    }
    if (step % 500 == 0) allocator->purge();
    ASSERT_EQ(allocator->stats().live_bytes, live_bytes);
  }
  live.clear();
  allocator->purge();
  EXPECT_EQ(allocator->stats().reserved_bytes, 0);
}

TEST(SharedArena, ReusesABlockOnlyWhenEveryBorrowerHasLetGo) {
  const auto owner = detail::SharedArena::create(2);
  const auto reader = detail::SharedArena::open(detail::Descriptor(dup(owner->descriptor())));
  const auto allocator =
      std::make_shared<CachingAllocator>(AllocatorSetup{"an arena", owner->upstream()});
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
