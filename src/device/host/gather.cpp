#include <cstring>

#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

/// `run_bytes` is a size, or a constant that lets the compiler turn memcpy into one move.
template <class Size>
std::byte* gather_axes(std::byte* target, const std::byte* source, Size run_bytes,
                       std::span<const ByteLayout::Axis> axes) {
  const auto [count, stride] = axes.back();
  if (axes.size() == 1) {
    for (std::int64_t i = 0; i < count; ++i, target += run_bytes) {
      std::memcpy(target, source + i * stride, run_bytes);
    }
    return target;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    target = gather_axes(target, source + i * stride, run_bytes, axes.first(axes.size() - 1));
  }
  return target;
}

template <std::size_t bytes>
constexpr std::integral_constant<std::size_t, bytes> fixed{};

}  // namespace

void gather_bytes(std::byte* target, const std::byte* source, const ByteLayout& layout) {
  if (layout.axes.empty()) return copy_bytes(target, {source, layout.run_bytes});
  const auto with = [&](auto run_bytes) { gather_axes(target, source, run_bytes, layout.axes); };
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

}  // namespace repliq::detail
