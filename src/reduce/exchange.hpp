#pragma once

#include <cstddef>
#include <vector>

#include "group/fabric.hpp"
#include "reduce/weighted_sum.hpp"
#include "working/buckets.hpp"

namespace repliq::detail {

/// The elements of a bucket that one of `parts` adds up. No two share a cache line.
struct Shard {
  Shard(const Bucket& bucket, std::size_t part, std::size_t parts);

  std::size_t first;
  std::size_t count;
};

/// An element of a bucket whose sum does not fit its dtype.
struct Overflow {
  const Bucket* bucket;
  std::size_t element;
};

/// Where one bucket lies in the memory of a domain's leader, as it crosses between domains.
struct ExchangeSlot {
  /// The domain's partial sums. Those of floats in a mean are the domain's own mean.
  std::byte* partial;
  /// Every domain's sum of this domain's shard.
  std::byte* incoming;
  std::byte* result;

  static std::size_t bytes(const Buckets& buckets, std::size_t domains);
  static ExchangeSlot at(std::byte* start, const Buckets& buckets);
};

/// A leader's part in adding up one bucket over all domains. It gets every domain's sum of one
/// shard, adds those in a fixed order, and sends the result to all, so no rounding happens twice.
class Exchange {
 public:
  Exchange(Group& group, const std::vector<int>& leaders);

  /// Over TCP, MPI sends a short message at once, and a long one only after a handshake. That
  /// leaves the link idle if either rank polls seldom, as one that is computing does.
  void use_short_messages(bool wanted) noexcept {
    message_bytes_ = wanted ? 60 * kib : largest_send;
  }

  /// Every leader calls each of these two for the buckets in one order. A domain whose factor is
  /// zero sends no sums.
  void send_partial(const Bucket& bucket, const ExchangeSlot& slot,
                    std::span<const Factor> factors_of_domains);
  /// Does nothing, and says so, while sums are still to come. Sets `overflow` if it finds one.
  bool try_to_send_result(const WeightedSum::Rounding& rounding, std::optional<Overflow>& overflow);
  bool finished();

 private:
  void send(ConstBytes bytes, int to, Tag tag);
  void receive(Bytes bytes, int from, Tag tag);

  Group& group_;
  const std::vector<int>& leaders_;
  std::size_t own_;
  std::size_t message_bytes_ = largest_send;
  const Bucket* bucket_ = nullptr;
  std::byte* result_ = nullptr;
  WeightedSum sum_;
  std::vector<Request> partials_;
  std::vector<Request> others_;
};

}  // namespace repliq::detail
