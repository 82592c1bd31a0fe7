#pragma once

#include <span>

#include "model/pack.hpp"

// The digests that a lazy store takes of its values as they are committed.
namespace repliq::detail {

/// A value, and bytes that are equal to it, which a queue's device can read.
struct DigestSource {
  const Revision* revision;
  const std::byte* bytes;
};

/// The array that a value is copied from, if a kernel can take its digest there. That spares a
/// value in host memory a second trip over the link.
std::optional<DigestSource> digest_source(const Revision& revision, const Array& origin);

/// The bytes must last until the work now on `queue` is done.
void record_digests(Pools& pools, std::span<const DigestSource> sources, Queue queue);
/// Queues those that the packs' values still lack, after the writes to their home replicas.
void record_digests(Pools& pools, const Packs& packs, Queue queue);

}  // namespace repliq::detail
