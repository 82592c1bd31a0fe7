#include "working/overlaps.hpp"

#include <algorithm>
#include <numeric>

#include "core/array_access.hpp"
#include "memory/array_copy.hpp"

namespace repliq::detail {
namespace {

/// Marks the units of a strided array that starts at `offset`, and says whether any was marked.
bool mark_runs(std::vector<bool>& taken, std::int64_t unit, std::int64_t offset,
               std::size_t run_bytes, std::span<const ByteLayout::Axis> axes) {
  if (axes.empty()) {
    const auto first = taken.begin() + offset / unit;
    const auto last = first + static_cast<std::int64_t>(run_bytes) / unit;
    const bool clash = std::find(first, last, true) != last;
    std::fill(first, last, true);
    return clash;
  }
  for (std::int64_t step = 0; step < axes.back().count; ++step) {
    if (mark_runs(taken, unit, offset + step * axes.back().stride, run_bytes,
                  axes.first(axes.size() - 1)))
      return true;
  }
  return false;
}

/// For arrays whose bounds overlap.
bool share_a_byte(std::span<const Array> arrays, const Overlap& candidates) {
  const auto dense = [&](std::size_t index) { return is_dense(arrays[index]); };
  if (std::ranges::all_of(candidates.members, dense)) return true;

  const auto offset_of = [&](std::size_t index) {
    return bytes_of(arrays[index]) - candidates.extent.data();
  };
  std::int64_t unit = 0;
  for (const std::size_t index : candidates.members) {
    const ByteLayout layout = byte_layout(arrays[index]);
    unit = std::gcd(std::gcd(unit, offset_of(index)), static_cast<std::int64_t>(layout.run_bytes));
    for (const ByteLayout::Axis& axis : layout.axes) unit = std::gcd(unit, axis.stride);
  }
  std::vector<bool> taken(candidates.extent.size() /
                          unit);  // NOLINT(*DivideZero): no run is empty.
  return std::ranges::any_of(candidates.members, [&](std::size_t index) {
    const ByteLayout layout = byte_layout(arrays[index]);
    return mark_runs(taken, unit, offset_of(index), layout.run_bytes, layout.axes);
  });
}

}  // namespace

bool is_dense(const Array& array) {
  const auto [begin, end] = bounds_of(array);
  return static_cast<std::size_t>(end - begin) == array.bytes();
}

std::vector<Overlap> find_overlaps(std::span<const Array> arrays) {
  struct Bounds {
    const std::byte* begin;
    const std::byte* end;
    std::size_t index;
  };
  std::vector<Bounds> sorted;
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    const auto [begin, end] = bounds_of(arrays[index]);
    if (arrays[index].bytes() > 0) sorted.push_back({begin, end, index});
  }
  std::ranges::sort(sorted, [](const Bounds& a, const Bounds& b) {
    return std::tie(a.begin, b.end, a.index) < std::tie(b.begin, a.end, b.index);
  });

  std::vector<Overlap> overlaps;
  for (auto first = sorted.begin(), last = first; first != sorted.end(); first = last) {
    const std::byte* end = first->end;
    for (++last; last != sorted.end() && last->begin < end; ++last) end = std::max(end, last->end);
    if (last - first == 1) continue;
    Overlap overlap{
        {}, {const_cast<std::byte*>(first->begin), static_cast<std::size_t>(end - first->begin)}};
    for (const Bounds& member : std::span(first, last)) overlap.members.push_back(member.index);
    if (share_a_byte(arrays, overlap)) overlaps.push_back(std::move(overlap));
  }
  return overlaps;
}

}  // namespace repliq::detail
