#pragma once

#include <cstddef>
#include <cstdint>

#include <repliq/dtype.hpp>

#include "core/host_device.hpp"

namespace repliq::detail {

/// What a codec needs to know of a dtype. Any bytes may be read as any type: the wrong one only
/// makes their code longer.
struct ElementType {
  /// 1, 2, 4 or 8.
  std::uint8_t bytes = 1;
  /// Those below the sign bit, for floating-point numbers. Integers have none.
  std::uint8_t exponent_bits = 0;

  REPLIQ_HOST_DEVICE unsigned bits() const { return 8U * bytes; }
  REPLIQ_HOST_DEVICE unsigned mantissa_bits() const { return bits() - 1 - exponent_bits; }
  bool is_valid() const {
    return (bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8) && exponent_bits <= 11 &&
           exponent_bits < bits();
  }
};

/// A complex number is two elements, and a dtype of fewer than eight bits counts as bytes.
inline ElementType element_type(DType dtype) {
  switch (dtype) {
    case DType::f8_e4m3:
    case DType::f8_e4m3fnuz:
      return {1, 4};
    case DType::f8_e5m2:
    case DType::f8_e5m2fnuz:
      return {1, 5};
    case DType::f16:
      return {2, 5};
    case DType::bf16:
      return {2, 8};
    case DType::f32:
    case DType::c64:
      return {4, 8};
    case DType::f64:
      return {8, 11};
    default:
      return {static_cast<std::uint8_t>((bits(dtype) + 7) / 8), 0};
  }
}

/// Calls `visit` with a zero of the unsigned integer type that is as wide as the elements.
template <class Visit>
REPLIQ_HOST_DEVICE auto with_width(ElementType type, Visit visit) {
  if (type.bytes == 1) return visit(std::uint8_t{});
  if (type.bytes == 2) return visit(std::uint16_t{});
  if (type.bytes == 4) return visit(std::uint32_t{});
  return visit(std::uint64_t{});
}

}  // namespace repliq::detail
