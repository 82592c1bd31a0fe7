#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <repliq/dtype.hpp>
#include <repliq/shape.hpp>

#include "group/call.hpp"

namespace repliq::detail {

/// Compares the digests of every replica of some arrays, over all ranks. Only those of arrays on
/// which some replica differs from the reference travel.
class DigestVote {
 public:
  /// What one device holds of one array.
  struct Ballot {
    std::uint64_t array;
    std::uint64_t digest;
    std::int32_t rank;
    std::int16_t device;
    /// 0 where it has no say, as for a view of memory that another device is counted for.
    std::int16_t weight;
  };

  /// Collective. `references` has a digest for each array, and is the same on every rank. It stands
  /// unless another digest gets more weight.
  DigestVote(Call& call, std::vector<std::uint64_t> references, const std::vector<Ballot>& own);

  /// The digest that is taken for right.
  std::uint64_t winner(std::size_t array) const { return winners_[array]; }
  /// The ballots that differ from their array's winner, in the order of ranks and then of `own`.
  std::vector<Ballot> outliers() const;
  /// A replica that has the winner, or null, for an array that has outliers.
  const Ballot* holder_of_winner(std::size_t array) const;

 private:
  std::vector<std::uint64_t> winners_;
  std::vector<Ballot> ballots_;
};

/// What an array with that `digest` adds to the digest of a store.
std::uint64_t digest_term_of_array(std::string_view name, DType dtype, const Shape& shape,
                                   std::uint64_t digest);

}  // namespace repliq::detail
