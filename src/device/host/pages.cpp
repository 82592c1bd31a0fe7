#include "device/host/pages.hpp"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <repliq/options.hpp>

#include "core/cgroups.hpp"
#include "core/fail.hpp"

namespace repliq::detail {
namespace {

constexpr int untouched = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// In all the process's ranges.
std::atomic<std::size_t> reserved_address_bytes = 0;

class HostPages final : public Upstream {
 public:
  std::span<std::byte> reserve() override {
    range_ = AddressRange(growable_range_bytes(4));
    madvise(range_.data(), range_.bytes().size(), MADV_HUGEPAGE);  // A hint, which may be refused.
    return range_.bytes();
  }
  std::size_t granularity() const override { return huge_page_bytes; }
  std::size_t available() const override { return available_host_bytes(); }

  std::byte* map(std::byte* at, std::size_t bytes) override {
    return mprotect(at, bytes, PROT_READ | PROT_WRITE) == 0 ? at : nullptr;
  }
  void unmap(std::byte* at, std::size_t bytes) noexcept override {
    madvise(at, bytes, MADV_DONTNEED);
    mprotect(at, bytes, PROT_NONE);
  }

 private:
  AddressRange range_;
};

class HostMalloc final : public Upstream {
 public:
  std::span<std::byte> reserve() override { return {}; }
  std::size_t granularity() const override { return 1; }
  std::size_t available() const override { return available_host_bytes(); }

  std::byte* map(std::byte* /*at*/, std::size_t bytes) override {
    void* memory = nullptr;
    return posix_memalign(&memory, block_alignment, bytes) == 0 ? static_cast<std::byte*>(memory)
                                                                : nullptr;
  }
  void unmap(std::byte* at, std::size_t /*bytes*/) noexcept override { std::free(at); }
};

}  // namespace

AddressRange::AddressRange(std::size_t bytes) {
  void* mapped = mmap(nullptr, bytes + huge_page_bytes, PROT_NONE, untouched, -1, 0);
  if (mapped == MAP_FAILED) {
    throw OutOfMemory(fmt::format("cannot reserve {} of addresses: {}; see `ulimit -v`",
                                  format_size(bytes), system_error_text()));
  }
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const std::size_t lead = round_up(address, huge_page_bytes) - address;
  std::byte* start = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + bytes, huge_page_bytes - lead);
  start_ = {start, Unmap{bytes}};
  reserved_address_bytes += bytes;
}

void AddressRange::Unmap::operator()(std::byte* start) const noexcept {
  munmap(start, bytes);
  reserved_address_bytes -= bytes;
}

std::size_t growable_range_bytes(std::size_t ranges) {
  const auto memory = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  // A process has 128 TiB of addresses, of which the program, CUDA and mapped files need a part.
  constexpr std::size_t budget = std::size_t{96} << 40;
  std::size_t left = budget - std::min(budget, reserved_address_bytes.load());
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) == 0) left = std::min(left, limit.rlim_cur);
  return round_up(std::clamp<std::size_t>(left / 3 / ranges, 1, 2 * memory), huge_page_bytes);
}

std::size_t available_host_bytes() {
  std::ifstream meminfo("/proc/meminfo");
  std::size_t memory = std::numeric_limits<std::size_t>::max() / 2;
  std::size_t swap = 0;
  std::size_t kibibytes = 0;
  for (std::string key; meminfo >> key >> kibibytes; meminfo.ignore(80, '\n')) {
    if (key == "MemAvailable:") memory = kibibytes * kib;
    if (key == "SwapFree:") swap = kibibytes * kib;
  }
  return std::min(memory + swap, Cgroups::own().available_bytes(swap));
}

std::unique_ptr<Upstream> make_host_pages() { return std::make_unique<HostPages>(); }

std::unique_ptr<Upstream> make_host_malloc() { return std::make_unique<HostMalloc>(); }

}  // namespace repliq::detail
