#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "group/call.hpp"
#include "model/pack.hpp"

// Several ranks that see the same origins each read a part of a push, and send that.
namespace repliq::detail {

struct Readers {
  /// In order. Empty if the root reads alone.
  std::vector<int> ranks{};
  /// On each of those ranks, the same origins in the same order.
  std::vector<const Origin*> origins{};
};

/// Some of the bytes of packs that follow each other in memory, and the rank that sends them.
struct Stripe {
  std::span<const std::shared_ptr<Pack>> packs;
  std::size_t offset;
  std::size_t bytes;
  int sender;
};

/// Collective. Gives every rank's `packs` the sources that the root's have. They have no origin on
/// a rank that is no reader.
void share_sources(Call& call, const Packs& packs, const Readers& readers, int root);

/// Cuts those of the `extents` that have sources into stripes of up to `longest` bytes, which go to
/// the `readers` in turn, and add up to about the same for each.
std::vector<Stripe> deal_out(const std::vector<Stripe>& extents, std::span<const int> readers,
                             std::size_t longest);

}  // namespace repliq::detail
