#include <sys/mman.h>
#include <unistd.h>

#include "support/job.hpp"

namespace repliq::test {
namespace {

using Huge = JobTest;

TEST_F(Huge, ArraysPastTwoAndFourGibibytesArrive) {
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < 15L << 30) {
    GTEST_SKIP() << "needs 16 GB of memory";
  }
  for (const std::int64_t size : {(1L << 31) + 8, (1L << 32) + 8}) {
    // Mostly untouched zeros, which take no memory, with marks on both sides of each boundary.
    auto* source = static_cast<std::uint8_t*>(mmap(
        nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    madvise(source, size, MADV_HUGEPAGE);
    const std::vector<std::int64_t> marks{0, (1L << 30) - 8, (1L << 31) - 8, size - 16};
    for (const std::int64_t at : marks) std::memcpy(source + at, pattern(16, at).data(), 16);
    store.broadcast({{"w", Array::borrow(source, DType::u8, {size})}}, 0);
    munmap(source, size);

    for (const std::int64_t at : marks) {
      EXPECT_EQ(read_back(context, store.get("w").slice(0, at, at + 16)), pattern(16, at)) << at;
    }
    EXPECT_THAT(store.verify().mismatches, IsEmpty());
    if (is_writer()) store.erase("w");
    store.sync();
  }
}

TEST(HugeDelta, ChangesAnElementPastTwoGibibytes) {
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < 15L << 30)
    GTEST_SKIP() << "needs 16 GB of memory";
  constexpr std::int64_t size = (1L << 31) + 8;
  Context context({.deltas = Deltas::always});
  Store store(context, "test", {.mode = Sync::lazy});
  auto* source = static_cast<std::uint8_t*>(mmap(
      nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  madvise(source, size, MADV_HUGEPAGE);
  for (const std::uint8_t last : {1, 2}) {
    source[size - 1] = last;
    store.broadcast({{"w", Array::borrow(source, DType::u8, {size})}}, 0);
    EXPECT_THAT(read_back(context, store.get("w").slice(0, size - 2, size)), ElementsAre(0, last));
  }
  munmap(source, size);
  EXPECT_GT(sum_over_ranks(context.counters().bytes_saved_by_deltas), size * 99 / 100);
}

}  // namespace
}  // namespace repliq::test
