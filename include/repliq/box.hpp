#pragma once

#include <string>

#include <repliq/array.hpp>
#include <repliq/export.hpp>
#include <repliq/shape.hpp>

// Rectangular parts of arrays, for writers and readers that hold less than the whole.
namespace repliq {

/// The elements from `start` on, and `shape` of them along each dimension.
struct Box {
  Dims start;
  Shape shape;

  friend bool operator==(const Box&, const Box&) = default;
};

/// Such as "[0:4, 8:16]".
REPLIQ_API std::string to_string(const Box& box);

struct NamedBox {
  std::string name;
  Box box;
};

/// The values of one box of a larger array. A rank may have any number under one name.
struct Shard {
  std::string name;
  /// It may be strided, or empty.
  Array value;
  /// The shape of the larger array, and where in it `value` starts.
  Shape whole;
  Dims start;
};

}  // namespace repliq
