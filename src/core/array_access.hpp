#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>

#include <repliq/array.hpp>

namespace repliq::detail {

/// The library's side of Array.
struct ArrayAccess {
  /// A contiguous array over `bytes`, whose size the caller has checked against the shape.
  static Array make(std::shared_ptr<Storage> storage, std::span<std::byte> bytes, DType dtype,
                    std::span<const std::int64_t> shape, const Device& device, bool writable) {
    return {std::move(storage), bytes, dtype, shape, device, writable};
  }

  /// Makes `array` the one that its memory was allocated for. `expiry` is a part of its storage.
  static void make_owner(Array& array, const Expiry& expiry) {
    array.expiry_ = &expiry;
    array.owner_ = true;
  }
  /// For borrowed memory whose owner can be kept after all.
  static void set_storage(Array& array, std::shared_ptr<Storage> storage) {
    array.storage_ = std::move(storage);
  }
  static bool is_owner(const Array& array) { return array.owner_; }
  /// A store keeps the values of such an array in host memory.
  static bool is_of_working_copy(const Array& array) { return array.of_working_copy_; }
  static void set_of_working_copy(Array& array) { array.of_working_copy_ = true; }

  static std::size_t axis(const Array& array, std::int64_t dim) { return array.axis(dim); }
  /// Null for borrowed memory.
  static const std::shared_ptr<Storage>& storage(const Array& array) { return array.storage_; }
};

inline const std::byte* bytes_of(const Array& array) {
  return static_cast<const std::byte*>(array.data());
}

/// Such as "F32[3, 4]".
inline std::string describe(DType dtype, const Shape& shape) {
  return std::string(to_string(dtype)) + to_string(shape);
}
inline std::string describe(const Array& array) { return describe(array.dtype(), array.shape()); }

}  // namespace repliq::detail
