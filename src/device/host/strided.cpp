#include <algorithm>
#include <cstring>

#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

template <class Visit>
void walk(std::int64_t offset, std::span<const ByteLayout::Axis> axes, Visit& visit) {
  const auto [count, stride] = axes.back();
  if (axes.size() == 1) {
    for (std::int64_t i = 0; i < count; ++i) visit(offset + i * stride);
    return;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    walk(offset + i * stride, axes.first(axes.size() - 1), visit);
  }
}

template <std::size_t bytes>
constexpr std::integral_constant<std::size_t, bytes> fixed{};

/// Calls `visit` with the offset and size of each run of a strided array, in row-major order. A
/// common size comes as a constant, which lets the compiler turn memcpy into one move.
template <class Visit>
void for_each_run(const ByteLayout& layout, Visit visit) {
  const auto with = [&](auto run_bytes) {
    auto each = [visit, run_bytes](std::int64_t offset) mutable { visit(offset, run_bytes); };
    walk(0, layout.axes, each);
  };
  switch (layout.run_bytes) {
    case 1:
      return with(fixed<1>);
    case 2:
      return with(fixed<2>);
    case 4:
      return with(fixed<4>);
    case 8:
      return with(fixed<8>);
    default:
      return with(layout.run_bytes);
  }
}

}  // namespace

void gather_bytes(std::byte* target, const std::byte* source, const ByteLayout& layout) {
  if (layout.axes.empty()) return copy_bytes(target, {source, layout.run_bytes});
  for_each_run(layout, [=](std::int64_t offset, auto bytes) mutable {
    std::memcpy(target, source + offset, bytes);
    target += bytes;
  });
}

void scatter_bytes(std::byte* target, const ByteLayout& layout, const std::byte* source) {
  if (layout.axes.empty()) return copy_bytes(target, {source, layout.run_bytes});
  for_each_run(layout, [=](std::int64_t offset, auto bytes) mutable {
    std::memcpy(target + offset, source, bytes);
    source += bytes;
  });
}

void for_each_run_in(const ByteLayout& layout, std::size_t first, std::size_t bytes,
                     FunctionRef<void(std::int64_t, std::size_t)> visit) {
  for (const std::size_t end = first + bytes; first < end;) {
    std::uint64_t run = first;
    const std::size_t skipped = divide(run, layout.run_bytes);
    auto offset = static_cast<std::int64_t>(skipped);
    for (const auto [count, stride] : layout.axes)
      offset += static_cast<std::int64_t>(divide(run, count)) * stride;
    const std::size_t length = std::min(layout.run_bytes - skipped, end - first);
    visit(offset, length);
    first += length;
  }
}

void fill_bytes(std::byte* target, const ByteLayout& layout, std::uint64_t pattern) {
  const auto fill_run = [=](std::int64_t offset, auto bytes) {
    const std::size_t whole = bytes - bytes % sizeof pattern;
    for (std::size_t at = 0; at < whole; at += sizeof pattern) {
      std::memcpy(target + offset + at, &pattern, sizeof pattern);
    }
    std::memcpy(target + offset + whole, &pattern, bytes % sizeof pattern);
  };
  layout.axes.empty() ? fill_run(0, layout.run_bytes) : for_each_run(layout, fill_run);
}

}  // namespace repliq::detail
