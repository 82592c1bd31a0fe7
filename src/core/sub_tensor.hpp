#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <repliq/array.hpp>

namespace repliq::detail {

/// An array's dimensions, as those that each sub-tensor keeps and those that count sub-tensors.
struct SubTensorLayout {
  struct Axis {
    std::int64_t extent;
    std::int64_t stride;

    friend auto operator<=>(const Axis&, const Axis&) = default;  // NOLINT(*-use-nullptr)
  };

  /// Throws if a dimension is out of range.
  SubTensorLayout(const Array& array, const Dims& kept, bool keep_unit_dims);

  std::int64_t offset_of(std::int64_t index) const noexcept;
  /// Writes all `count` offsets.
  void write_offsets(std::int64_t* offsets) const noexcept;

  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  /// Outermost first, without those of extent 1. The offsets depend on nothing else.
  std::vector<Axis> iterated;
  std::int64_t count = 1;
};

}  // namespace repliq::detail
