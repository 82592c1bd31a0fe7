#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "working/arithmetic.hpp"

namespace repliq::detail {

/// One step of a reduction: every target gets the weighted sum of the sources, and may be one of
/// them. It keeps its memory from one step to the next.
class WeightedSum {
 public:
  /// Whether operands are values of the dtype, or the wider sums of some of them.
  enum class Form { plain, partial };

  /// How a reduction's sums are finished.
  struct Rounding {
    Bound bound = Bound::none;
    WideInteger divisor = 1;
  };

  void clear() noexcept;
  /// At weight zero it is left out, since it may hold anything, even NaN.
  void add_source(const std::byte* source, Factor factor);
  void add_target(std::byte* target) { targets_.push_back(target); }

  /// For floats.
  Combination job(DType from, DType to, std::size_t elements, Bound bound) const;
  /// Returns the first element at which an integer result does not fit the dtype, if any does not.
  /// Opaque bytes have one source at most, which is copied.
  std::optional<std::size_t> add_on_host(DType dtype, Form from, Form to, std::size_t elements,
                                         const Rounding& rounding) const;

 private:
  template <class Source, class Target>
  std::optional<std::size_t> add_integers(std::size_t elements, WideInteger divisor) const;

  std::vector<const std::byte*> sources_;
  std::vector<double> float_factors_;
  std::vector<std::uint64_t> integer_factors_;
  std::vector<std::byte*> targets_;
};

}  // namespace repliq::detail
