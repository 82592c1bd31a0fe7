#include "model/packer.hpp"

#include <algorithm>
#include <utility>

#include "model/commit_digests.hpp"

namespace repliq::detail {
namespace {

/// Neighbours in both the origin and the pack become one read.
void add_source(std::vector<Pack::Source>& sources, const Pack::Source& source) {
  Pack::Source* last = sources.empty() ? nullptr : &sources.back();
  if (last != nullptr && last->origin == source.origin &&
      last->offset + last->bytes == source.offset &&
      last->position + last->bytes == source.position) {
    last->bytes += source.bytes;
  } else {
    sources.push_back(source);
  }
}

}  // namespace

const Revision& Packer::reserve(std::string_view name, DType dtype, const Shape& shape,
                                const Reservation& reservation) {
  const auto& [home, origin, position] = reservation;
  const Revision& revision =
      place(line_for(std::nullopt, home), name, dtype, shape, byte_size(dtype, shape));
  if (revision.bytes > 0 && origin != nullptr)
    add_source(revision.pack->sources, {revision.offset, revision.bytes, origin, position});
  return revision;
}

const Packs& Packer::seal() {
  for (Line& line : lines_) {
    if (line.open) {
      line.open->footprint = round_up(line.open->bytes, block_alignment);
      Block& block = line.open->replicas[line.open->home].block;
      const Block unused = block.split(line.open->footprint);
      close(line, std::move(line.open));
    }
    line.queue ? mark_written(line) : allocate_reserved(line);
  }
  lines_.clear();
  return packs_;
}

Packer::Line& Packer::line_for(const std::optional<Queue>& queue, int home) {
  for (Line& line : lines_) {
    if (line.queue == queue && line.home == home) return line;
  }
  return lines_.emplace_back(Line{queue, home});
}

const Revision& Packer::place(Line& line, std::string_view name, DType dtype, const Shape& shape,
                              std::size_t bytes) {
  Pack* pack = nullptr;
  std::size_t offset = 0;
  // An empty array must not wait for the bytes of neighbours.
  if (bytes >= small_array_bytes || bytes == 0) {
    pack = new_pack(line, bytes, dtype).get();
    pack->bytes = bytes;
    close(line, pack->shared_from_this());
  } else {
    if (line.open) offset = round_up(line.open->bytes, alignment_for(bytes));
    if (!line.open || offset + bytes > shared_pack_bytes) {
      std::shared_ptr<Pack> full =
          std::exchange(line.open, new_pack(line, shared_pack_bytes, dtype));
      if (full) close(line, std::move(full));
      offset = 0;
    }
    pack = line.open.get();
    pack->bytes = offset + bytes;
  }
  if (packing_.is_lazy && bytes > 0) pack->values.push_back({offset, bytes});
  return pack->add_revision(name, shape, dtype, offset, bytes);
}

std::shared_ptr<Pack> Packer::new_pack(Line& line, std::size_t bytes, DType dtype) {
  auto pack = std::make_shared<Pack>(local_.pools, local_.next_id(), line.home);
  pack->owner = packing_.owner;
  pack->store = packing_.store;
  pack->type = element_type(dtype);
  pack->footprint = round_up(bytes, block_alignment);
  if (line.queue) {
    pack->replicas[pack->home].block = carve(line, *pack);
    if (!line.queue->device.is_host()) pack->replicas[pack->home].writer = line.queue;
  }
  return packs_.emplace_back(std::move(pack));
}

/// Packs travel together only if they adjoin, which best fit would not have them do in a heap with
/// holes. Slabs double, so a small transaction takes no more than it needs.
Block Packer::carve(Line& line, const Pack& pack) {
  const std::size_t bytes = pack.footprint;
  constexpr std::size_t largest_slab = 32 * mib;
  auto& [free, carved_bytes] = bytes <= small_block_bytes ? line.for_small : line.for_large;
  if (free.size() < bytes) {
    CachingAllocator& allocator = local_.pools->replicas(pack.device_of(pack.home));
    std::size_t slab =
        pack.on_host ? 0 : std::min({carved_bytes, packing_.longest_extent, largest_slab});
    slab -= slab % bytes;
    free = {};
    if (slab >= 2 * bytes && !allocator.is_fragmented_for(slab))
      free = allocator.try_allocate(slab);
    if (!free) free = allocator.allocate_lasting(bytes);
  }
  carved_bytes += bytes;
  Block rest = free.split(bytes);
  return std::exchange(free, std::move(rest));
}

void Packer::close(Line& line, std::shared_ptr<Pack> pack) {
  if (pack->bytes % pack->type.bytes != 0) pack->type = {};
  line.closed_bytes += pack->bytes;
  line.closed.push_back(std::move(pack));
}

void Packer::mark_written(Line& line) {
  const Queue queue = line.queue.value();
  const Event written = local_.pools->backend_of(queue.device).record(queue);
  for (const auto& pack : line.closed) pack->replicas[pack->home].finish_writing(written);
  record_digests(*local_.pools, line.closed, queue);
  line.closed.clear();
  line.closed_bytes = 0;
}

void Packer::allocate_reserved(Line& line) {
  Packs& packs = line.closed;
  if (packs.empty()) return;
  sort_as_allocated(packs);
  const std::size_t replica = packs.front()->home;
  const Device device = packs.front()->device_of(replica);
  CachingAllocator& allocator = local_.pools->replicas(device);
  for (const auto& pack : packs) {
    if (pack->bytes == 0) pack->replicas[replica].finish_writing(nullptr);
  }
  // A push maps a GPU's cold heap while its first bytes travel.
  if (!device.is_host() && !packing_.is_lazy &&
      line.closed_bytes / 2 > allocator.stats().cached_bytes + local_.settings.bucket_bytes)
    return;
  // With no holes to fill, one request lets several threads make the arena's pages.
  const bool is_cold = device.is_host() && local_.pools->arena() != nullptr &&
                       allocator.stats().cached_bytes < 2 * huge_page_bytes;
  const std::size_t longest = is_cold ? unlimited : device.is_host() ? 0 : packing_.longest_extent;
  taking_host_memory(device.is_host() ? line.closed_bytes : 0, [&] {
    for (auto first = packs.begin(); first != packs.end();) {
      auto last = first + 1;
      std::size_t bytes = (*first)->footprint;
      while (last != packs.end() && (*last)->is_small() == (*first)->is_small() &&
             bytes + (*last)->footprint <= longest)
        bytes += (*last++)->footprint;
      // Packs that outlive the rest of their run leave holes, which only single packs can fill.
      const std::span run(first, last);
      const std::size_t step =
          run.size() > 1 && allocator.is_fragmented_for(bytes) ? 1 : run.size();
      for (std::size_t at = 0; at < run.size(); at += step)
        allocate_together(*local_.pools, run.subspan(at, step), replica);
      first = last;
    }
  });
}

}  // namespace repliq::detail
