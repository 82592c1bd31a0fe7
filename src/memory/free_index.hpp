#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "memory/span_list.hpp"

namespace repliq::detail {

/// Free spans by size, in constant time: 64 bins for each power of two, with bitmaps of the bins
/// that are in use. The fit is exact below 32 KiB, and within 1/64 of the best above.
class FreeIndex {
 public:
  FreeIndex() = default;
  FreeIndex(const FreeIndex&) = delete;
  FreeIndex& operator=(const FreeIndex&) = delete;

  std::size_t bytes() const noexcept { return bytes_; }

  // Sizes are random to a branch predictor, so these two have no branches.
  void insert(Span* span) noexcept {
    const std::size_t bin = bin_of(span->bytes);
    span->listed_in = this;
    bytes_ += span->bytes;
    span->link = &heads_[bin];
    span->next = heads_[bin];
    or_dummy(span->next)->link = &span->next;
    heads_[bin] = span;
    used_bins_[bin / row_bins] |= bit(bin % row_bins);
    used_rows_ |= bit(bin / row_bins);
  }
  void remove(Span* span) noexcept {
    const std::size_t bin = bin_of(span->bytes);
    const std::size_t row = bin / row_bins;
    span->listed_in = nullptr;
    bytes_ -= span->bytes;
    *span->link = span->next;
    or_dummy(span->next)->link = span->link;
    used_bins_[row] &= ~bit(bin % row_bins, heads_[bin] == nullptr);
    used_rows_ &= ~bit(row, used_bins_[row] == 0);
  }

  /// The smallest span of at least `bytes`, or null.
  Span* best_fit(std::size_t bytes) const noexcept {
    // The request's own bin also holds spans that are a little too small. Trying them all is left
    // for when there is no larger one.
    const std::size_t bin = bin_of(bytes);
    Span* larger = nullptr;
    std::size_t tried = 0;
    for (Span* span = heads_[bin]; span != nullptr; span = span->next) {
      if (span->bytes >= bytes) return span;
      if (++tried == 4 && (larger = first_above(bin)) != nullptr) return larger;
    }
    return first_above(bin);
  }

  /// Those that may have `least` bytes or more, roughly the largest first.
  std::vector<Span*> spans(std::size_t least = 0) const {
    std::vector<Span*> all;
    const std::size_t bin = std::max<std::size_t>(bin_of(least), 1) - 1;
    for (Span* head = first_above(bin); head != nullptr; head = first_above(bin_of(head->bytes))) {
      for (Span* span = head; span != nullptr; span = span->next) all.push_back(span);
    }
    std::reverse(all.begin(), all.end());
    return all;
  }

 private:
  Span* or_dummy(Span* span) noexcept { return std::array{span, &dummy_}[span == nullptr]; }

  Span* first_above(std::size_t bin) const noexcept {
    std::size_t row = bin / row_bins;
    std::uint64_t larger = used_bins_[row] & above(bin % row_bins);
    if (larger == 0) {
      const std::uint64_t rows = used_rows_ & above(row);
      if (rows == 0) return nullptr;
      row = std::countr_zero(rows);
      larger = used_bins_[row];
    }
    return heads_[row * row_bins + std::countr_zero(larger)];
  }

  static constexpr std::size_t row_bins = 64;
  static constexpr std::size_t rows = 52;

  static constexpr std::uint64_t bit(std::size_t index, bool set = true) {
    return std::uint64_t{set} << index;
  }
  static constexpr std::uint64_t above(std::size_t index) { return ~std::uint64_t{1} << index; }
  static constexpr std::size_t bin_of(std::size_t bytes) {
    const std::size_t units = bytes / block_alignment;
    const std::size_t shift = std::bit_width(units | row_bins) - std::bit_width(row_bins);
    return shift * row_bins + (units >> shift);
  }

  Span dummy_;
  std::size_t bytes_ = 0;
  std::uint64_t used_rows_ = 0;
  std::array<std::uint64_t, rows> used_bins_{};
  std::array<Span*, rows * row_bins> heads_{};
};

}  // namespace repliq::detail
