#include "model/packer.hpp"

#include <algorithm>
#include <utility>

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "memory/parallel_copy.hpp"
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

const Revision& Packer::copy_in(std::string_view name, const Array& value, Stream stream) {
  Backend& backend = local_.backend();
  if (!value) reject("no value was given for array {}", quote(name));
  try {
    require_local(backend, value);
  } catch (const Error& error) {
    fail(error.code(), "cannot set array {}: {}", quote(name), error.what());
  }
  const bool upload = value.device().is_host() && !backend.is_host();
  Queue queue;
  if (upload) {
    queue = backend.queue(local_.current_device(), Lane::upload);
  } else if (!backend.is_host()) {
    queue = {value.device(), stream};
  }

  Line& line = line_for(queue);
  const Revision& revision = place(line, name, value.dtype(), value.shape(), value.bytes());
  std::byte* target = revision.pack->replicas[revision.pack->home].data() + revision.offset;
  if (upload) {
    if (!line.uploader) line.uploader = std::make_unique<Uploader>(*local_.pools, queue.device);
    upload_values(*local_.pools, *line.uploader, target, value);
  } else if (packing_.is_lazy && backend.is_host() && value.contiguous() && value.bytes() > 0) {
    revision.pack->values.back().digest = copy_and_digest(target, {bytes_of(value), value.bytes()});
  } else if (backend.is_host() && value.contiguous() && value.bytes() >= 2 * mib) {
    ParallelCopy copy;
    copy.add(target, {bytes_of(value), value.bytes()});
    copy.run(local_.settings.threads);
  } else {
    pack_values(backend, target, value, queue);
    note_use(backend, value, queue);
  }
  // With an event for each stretch, sending can start before all the copies are done.
  if (line.closed_bytes >= local_.settings.bucket_bytes / 2) mark_written(line);
  return revision;
}

const Revision& Packer::reserve(std::string_view name, DType dtype, const Shape& shape,
                                const Origin& origin, std::uint64_t position) {
  if (deferred_ == nullptr) {
    const Device device = local_.backend().is_host() ? Device{} : local_.current_device();
    deferred_ = &lines_.emplace_back(Line{{device}});
  }
  const Revision& revision = place(*deferred_, name, dtype, shape, byte_size(dtype, shape));
  if (revision.bytes > 0) {
    add_source(revision.pack->sources, {revision.offset, revision.bytes, &origin, position});
  }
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
    &line == deferred_ ? allocate_deferred(line) : mark_written(line);
  }
  lines_.clear();
  deferred_ = nullptr;
  return packs_;
}

Packer::Line& Packer::line_for(const Queue& queue) {
  for (Line& line : lines_) {
    if (line.queue == queue && &line != deferred_) return line;
  }
  return lines_.emplace_back(Line{queue});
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
  auto pack = std::make_shared<Pack>(local_.pools, local_.next_id(), line.queue.device.index());
  pack->owner = packing_.owner;
  pack->store = packing_.store;
  pack->element_bytes = element_bytes(dtype);
  pack->footprint = round_up(bytes, block_alignment);
  if (&line != deferred_) {
    pack->replicas[pack->home].block = carve(line, pack->footprint);
    pack->replicas[pack->home].writer = line.queue;
  }
  return packs_.emplace_back(std::move(pack));
}

/// Packs travel together only if they adjoin, which best fit would not have them do in a heap with
/// holes. Slabs double, so a small transaction takes no more than it needs.
Block Packer::carve(Line& line, std::size_t bytes) {
  constexpr std::size_t largest_slab = 32 * mib;
  auto& [free, carved_bytes] = bytes <= small_block_bytes ? line.for_small : line.for_large;
  if (free.size() < bytes) {
    CachingAllocator& allocator = local_.pools->replicas(line.queue.device);
    std::size_t slab = std::min({carved_bytes, packing_.longest_extent, largest_slab});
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
  if (pack->bytes % pack->element_bytes != 0) pack->element_bytes = 1;
  line.closed_bytes += pack->bytes;
  line.closed.push_back(std::move(pack));
}

void Packer::mark_written(Line& line) {
  const Event written = local_.backend().record(line.queue);
  for (const auto& pack : line.closed) pack->replicas[pack->home].finish_writing(written);
  record_digests(*local_.pools, line.closed, line.queue);
  line.closed.clear();
  line.closed_bytes = 0;
}

void Packer::allocate_deferred(Line& line) {
  Packs& packs = line.closed;
  sort_as_allocated(packs);
  // With no holes to fill, one request lets several threads make the arena's pages.
  const bool is_cold = local_.pools->arena() != nullptr &&
                       local_.pools->host_replicas().stats().cached_bytes < 2 * huge_page_bytes;
  const std::size_t longest = is_cold ? unlimited : packing_.longest_extent;
  for (auto first = packs.begin(); first != packs.end();) {
    auto last = first + 1;
    std::size_t bytes = (*first)->footprint;
    while (last != packs.end() && (*last)->is_small() == (*first)->is_small() &&
           bytes + (*last)->footprint <= longest)
      bytes += (*last++)->footprint;
    // Packs that outlive the rest of their run leave holes, which only single packs can fill.
    const std::span run(first, last);
    const bool apart =
        run.size() > 1 && local_.pools->replicas(line.queue.device).is_fragmented_for(bytes);
    const std::size_t step = apart ? 1 : run.size();
    for (std::size_t at = 0; at < run.size(); at += step)
      allocate_together(*local_.pools, run.subspan(at, step), line.queue.device.index());
    first = last;
  }
  for (const auto& pack : packs) {
    if (pack->sources.empty()) pack->replicas[pack->home].finish_writing(nullptr);
  }
}

}  // namespace repliq::detail
