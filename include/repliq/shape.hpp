#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include <repliq/dtype.hpp>
#include <repliq/export.hpp>

namespace repliq {

/// One integer per dimension, for any number of dimensions. Up to five need no allocation.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values)) {}
  Dims(const std::vector<std::int64_t>& values) : Dims(std::span(values)) {}
  Dims(std::span<const std::int64_t> values) {
    if (values.size() > few_.size()) {
      many_.assign(values.begin(), values.end());
    } else {
      few_size_ = values.size();
      // With a fixed bound it unrolls, where a plain copy would call memcpy.
      for (std::size_t dim = 0; dim < few_.size() && dim < values.size(); ++dim)
        few_[dim] = values[dim];
    }
  }

  std::size_t size() const noexcept { return many_.empty() ? few_size_ : many_.size(); }
  bool empty() const noexcept { return size() == 0; }
  const std::int64_t* data() const noexcept { return many_.empty() ? few_.data() : many_.data(); }
  const std::int64_t* begin() const noexcept { return data(); }
  const std::int64_t* end() const noexcept { return data() + size(); }
  std::int64_t operator[](std::size_t dim) const noexcept { return data()[dim]; }

  friend bool operator==(const Dims& a, const Dims& b) noexcept {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::array<std::int64_t, 5> few_{};
  std::size_t few_size_ = 0;
  std::vector<std::int64_t> many_;
};

/// Extents, outermost first. A scalar has none.
using Shape = Dims;
/// Distances between neighbours along each dimension, in elements. They may be zero or negative.
using Strides = Dims;

/// Throws if an extent is negative or the count overflows.
REPLIQ_API std::int64_t element_count(const Shape& shape);
/// The size of a contiguous array. Throws if it overflows or is not a whole number of bytes.
REPLIQ_API std::size_t byte_size(DType dtype, const Shape& shape);
/// Such as "[3, 4]".
REPLIQ_API std::string to_string(const Dims& dims);

}  // namespace repliq
