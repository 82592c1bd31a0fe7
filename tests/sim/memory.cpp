#include "sim/memory.hpp"

#include <cstring>

#include <sys/mman.h>

#include "sim/machine.hpp"

namespace sim {
namespace {

constexpr int poison = 0xa5;

const std::byte* as_address(const void* pointer) { return static_cast<const std::byte*>(pointer); }

std::byte* shadow_of(const Region& region, const void* address) {
  return const_cast<std::byte*>(as_address(address)) + region.shadow_offset;
}

/// The entry of an address-keyed map that contains `address`, or its end.
template <class Map>
auto containing(Map& map, const void* address) {
  auto entry = map.upper_bound(as_address(address));
  if (entry == map.begin()) return map.end();
  --entry;
  return as_address(address) < entry->first + entry->second.bytes ? entry : map.end();
}

/// An access to the range that `after` does not come after, if it matters to a `use` of the range.
const Region::Access* find_conflict(Region& region, const Point& after, const std::byte* begin,
                                    const std::byte* end, Use use) {
  for (auto& [stream, accesses] : region.accesses) {
    while (!accesses.empty() && accesses.front().operation <= stream->observed)
      accesses.pop_front();
    const auto known = after.find(stream);
    const std::uint64_t ordered = known == after.end() ? 0 : known->second;
    for (auto it = accesses.rbegin(); it != accesses.rend() && it->operation > ordered; ++it) {
      if (it->begin < end && begin < it->end && (use == Use::write || it->use == Use::write)) {
        return &*it;
      }
    }
  }
  return nullptr;
}

}  // namespace

std::byte* Memory::add_region(Region::Kind kind, std::size_t bytes) {
  const std::size_t half = (bytes / mapping_granularity + 1) * mapping_granularity;
  void* pages =
      mmap(nullptr, 2 * half, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw Status{cudaErrorMemoryAllocation};
  auto* start = static_cast<std::byte*>(pages);
  const auto shadow_offset = static_cast<std::ptrdiff_t>(kind == Region::Kind::pinned ? 0 : half);
  mprotect(start + shadow_offset, half, PROT_READ | PROT_WRITE);
  regions_.emplace(start, Region{kind, bytes, shadow_offset});
  return start;
}

void Memory::remove_region(const void* start, Region::Kind kind) {
  const auto entry = regions_.find(as_address(start));
  if (entry == regions_.end() || entry->second.kind != kind) {
    Machine::get().refuse(cudaErrorInvalidValue, "memory was freed twice, or in the wrong way");
  }
  Region& region = entry->second;
  if (kind != Region::Kind::reserved) unmap(start, region.bytes);
  if (!region.mappings.empty()) throw Status{cudaErrorInvalidValue};
  // The addresses stay taken and inaccessible, so a later use can only fault or be refused.
  mprotect(shadow_of(region, start), region.bytes, PROT_NONE);
  if (kind == Region::Kind::reserved) {
    munmap(const_cast<void*>(start), 2 * region.shadow_offset);
    regions_.erase(entry);
  }
}

void Memory::register_pages(const void* start, std::size_t bytes) {
  const auto next = regions_.lower_bound(as_address(start));
  if (find(start) != nullptr || (next != regions_.end() && next->first < as_address(start) + bytes))
    Machine::get().refuse(cudaErrorHostMemoryAlreadyRegistered, "pages were registered twice");
  // The driver pins pages for writing, and so refuses a read-only mapping.
  if (madvise(const_cast<void*>(start), bytes, MADV_POPULATE_WRITE) != 0)
    Machine::get().refuse(cudaErrorInvalidValue, "pages that cannot be written were registered");
  regions_.emplace(as_address(start),
                   Region{Region::Kind::registered, bytes, 0, {{as_address(start), {bytes, 0}}}});
}

void Memory::unregister_pages(const void* start) {
  const auto entry = regions_.find(as_address(start));
  if (entry == regions_.end() || entry->second.kind != Region::Kind::registered)
    Machine::get().refuse(cudaErrorHostMemoryNotRegistered, "pages were unregistered twice");
  Region& region = entry->second;
  if (const auto* access =
          find_conflict(region, {}, entry->first, entry->first + region.bytes, Use::write))
    Machine::get().violation(std::string("pages were unregistered while ") + access->what +
                             " may use them");
  forget_watches(entry->first, region.bytes);
  regions_.erase(entry);
}

Region* Memory::find(const void* address) {
  const auto entry = containing(regions_, address);
  return entry == regions_.end() ? nullptr : &entry->second;
}

void Memory::map(const void* start, const Region::Mapping& mapping, int file, off_t offset) {
  const std::size_t bytes = mapping.bytes;
  Region* region = find(start);
  const std::byte* last = as_address(start) + bytes - 1;
  if (region == nullptr || region != find(last) ||
      containing(region->mappings, start) != region->mappings.end() ||
      region->mappings.lower_bound(as_address(start)) != region->mappings.upper_bound(last)) {
    Machine::get().refuse(cudaErrorInvalidValue, "addresses that are not free were mapped");
  }
  if (region->kind == Region::Kind::reserved &&
      mmap(shadow_of(*region, start), bytes, PROT_READ | PROT_WRITE,
           MAP_SHARED | MAP_FIXED | (mapping.is_imported ? 0 : MAP_POPULATE), file,
           offset) == MAP_FAILED)
    throw Status{cudaErrorMapBufferObjectFailed};
  region->mappings.emplace(as_address(start), mapping);
  if (mapping.is_imported) return;
  std::memset(shadow_of(*region, start), poison, bytes);
  if (!region->is_on_host()) peak_bytes = std::max(peak_bytes, bytes_in_use_[mapping.gpu] += bytes);
}

void Memory::unmap(const void* start, std::size_t bytes) {
  const Region::Mapping mapping = mapping_at(start);
  Region& region = *find(start);
  if (mapping.bytes != bytes || region.mappings.erase(as_address(start)) == 0) {
    Machine::get().refuse(cudaErrorInvalidValue, "part of a mapping was unmapped");
  }
  const auto* access =
      find_conflict(region, {}, as_address(start), as_address(start) + bytes, Use::write);
  if (access != nullptr) {
    Machine::get().violation(std::string("memory was freed while ") + access->what + " may use it");
  }
  forget_watches(as_address(start), bytes);
  if (mapping.is_imported) return;
  madvise(shadow_of(region, start), bytes,
          region.kind == Region::Kind::reserved ? MADV_REMOVE : MADV_DONTNEED);
  if (region.kind != Region::Kind::pinned) bytes_in_use_[mapping.gpu] -= bytes;
}

Region::Mapping& Memory::mapping_at(const void* address) {
  if (Region* region = find(address)) {
    const auto entry = containing(region->mappings, address);
    if (entry != region->mappings.end()) return entry->second;
  }
  Machine::get().refuse(cudaErrorInvalidValue, "memory that is freed, or not CUDA's, was used");
}

std::size_t Memory::bytes_in_use(int gpu) const {
  return bytes_in_use_.contains(gpu) ? bytes_in_use_.at(gpu) : 0;
}

std::byte* Memory::claim(Stream& stream, const void* start, std::size_t bytes, Use use,
                         const char* what) {
  Machine& machine = Machine::get();
  require_reachable(mapping_at(start).gpu, start, bytes, what);
  Region& region = *find(start);
  const std::byte* begin = as_address(start);
  const std::uint64_t operation = stream.completed + stream.queue.size() + 1;
  Point after = machine.scheduler.tail(stream);
  after[&stream] = operation;
  if (const auto* other = find_conflict(region, after, begin, begin + bytes, use)) {
    machine.violation(std::string("race: ") + what + " is not ordered after " + other->what);
  }
  if (use == Use::write) forget_watches(begin, bytes);
  // Only a few small reads are watched, as each call compares them all.
  if (region.is_on_host() && bytes <= 4096 && use == Use::read &&
      find_conflict(region, {}, begin, begin + bytes, use) == nullptr) {
    if (watches_.size() == 8) watches_.pop_front();
    watches_.push_back({&stream, operation, begin, {begin, begin + bytes}});
  }
  region.accesses[&stream].push_back({operation, begin, begin + bytes, use, what});
  return shadow_of(region, start);
}

void Memory::check_watches() {
  std::erase_if(watches_, [](const Watch& watch) {
    if (watch.operation <= watch.stream->observed) return true;
    if (std::memcmp(watch.start, watch.bytes.data(), watch.bytes.size()) == 0) return false;
    Machine::get().violation("the host wrote pinned memory that queued work may still read");
    return true;
  });
}

void Memory::forget_watches(const std::byte* start, std::size_t bytes) {
  std::erase_if(watches_, [&](const Watch& watch) {
    return watch.start < start + bytes && start < watch.start + watch.bytes.size();
  });
}

void Memory::require_reachable(int gpu, const void* start, std::size_t bytes, const char* what) {
  Machine& machine = Machine::get();
  Region* region = find(start);
  for (const std::byte* at = as_address(start); at < as_address(start) + bytes;) {
    const Region::Mapping& mapping = mapping_at(at);
    if (find(at) != region) {
      machine.refuse(cudaErrorInvalidValue, std::string(what) + " runs past its allocation");
    }
    const bool reachable = region->kind == Region::Kind::reserved
                               ? mapping.granted.contains(gpu)
                               : region->is_on_host() || mapping.gpu == gpu ||
                                     machine.enabled_peers.contains({gpu, mapping.gpu});
    if (!reachable) {
      machine.refuse(cudaErrorInvalidValue,
                     std::string(what) + " uses memory that its GPU cannot address");
    }
    at = containing(region->mappings, at)->first + mapping.bytes;
  }
}

}  // namespace sim
