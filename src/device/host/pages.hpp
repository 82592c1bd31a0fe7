#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "core/units.hpp"
#include "device/upstream.hpp"

namespace repliq::detail {

inline constexpr std::size_t huge_page_bytes = 2 * mib;

/// A range of addresses, aligned for huge pages, that is unmapped with this object.
class AddressRange {
 public:
  AddressRange() = default;
  /// Inaccessible, and takes no memory. Throws OutOfMemory.
  explicit AddressRange(std::size_t bytes);

  std::byte* data() const noexcept { return start_.get(); }
  std::span<std::byte> bytes() const noexcept { return {data(), start_.get_deleter().bytes}; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* start) const noexcept;
  };
  std::unique_ptr<std::byte, Unmap> start_;
};

/// How large each of `ranges` growable ranges may be: twice the machine's memory, which leaves room
/// for holes, or less if together they would take over a third of the addresses that are left.
std::size_t growable_range_bytes(std::size_t ranges);

/// The memory that the kernel could provide without killing a process, within its cgroups.
std::size_t available_host_bytes();

/// This process's own pages, in one growable range.
std::unique_ptr<Upstream> make_host_pages();
/// One allocation from the C library for each request, which sanitizers can watch.
std::unique_ptr<Upstream> make_host_malloc();

}  // namespace repliq::detail
