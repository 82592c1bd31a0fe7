#pragma once

#include <span>

#include <manifest_generated.h>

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

/// Whether the pack's digests can be read without a wait.
bool has_digests(const Pack& pack);
/// Appends them to `records`, for another process.
void list_digests(const Pack& pack, std::vector<schema::DigestRecord>& records);
/// Gives the pack one value from such a list. Throws unless that follows the last, inside the pack.
void add_value(Pack& pack, const schema::DigestRecord& record);
/// Whether a copy of the pack on the queue's device has those digests. It blocks.
bool matches_digests(Pools& pools, const Pack& pack, const std::byte* copy, Queue queue);

}  // namespace repliq::detail
