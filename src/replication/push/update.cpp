#include "replication/push/update.hpp"

#include <algorithm>
#include <atomic>

namespace repliq::detail {
namespace {

/// Whether some GPU of this rank would have to map more than `least_bytes` for the update.
bool outgrows_cache(const LocalState& local, const Update& update, std::size_t least_bytes) {
  if (local.backend().is_host()) return false;
  return std::ranges::any_of(local.backend().devices(), [&](Device gpu) {
    std::size_t bytes = 0;
    for (const auto& pack : update.packs)
      bytes += pack->on_host || pack->replicas[gpu.index()].data() ? 0 : pack->footprint;
    return bytes > least_bytes && bytes - least_bytes > local.pools->on(gpu).stats().cached_bytes;
  });
}

/// The update's extents on devices, in waves of at least `wave_bytes`, and then those on the host.
std::vector<Update> split(const Update& update, const LentArrays* only, std::size_t wave_bytes) {
  std::vector<Update> parts(1);
  Update on_host;
  for (std::size_t first = 0, extent = 0, size = 0; first < update.packs.size(); first += size) {
    size = update.extent_sizes.empty() ? 1 : update.extent_sizes[extent++];
    const std::span packs = std::span(update.packs).subspan(first, size);
    if (only != nullptr && !only->by_pack.contains(packs.front().get())) continue;
    if (parts.back().bytes >= wave_bytes) parts.emplace_back();
    Update& part = packs.front()->on_host ? on_host : parts.back();
    part.packs.insert(part.packs.end(), packs.begin(), packs.end());
    part.extent_sizes.push_back(size);
    for (const auto& pack : packs) part.bytes += pack->bytes;
  }
  parts.push_back(std::move(on_host));
  std::erase_if(parts, [](const Update& part) { return part.packs.empty(); });

  // Progress counts payload, which has no padding.
  std::size_t left = update.bytes;
  for (Update& part : parts) {
    part.arrays = update.arrays;
    part.coded = update.coded;
    part.bases = update.bases;
    left -= part.bytes = &part == &parts.back() ? left : std::min(part.bytes, left);
  }
  return parts;
}

/// While one wave travels, maps the GPU memory of those after it. If memory runs out, the push of
/// that wave finds so for itself.
class Mapper {
 public:
  Mapper(Pools& pools, std::span<const Update> waves) : pools_(pools), waves_(waves) {
    if (waves.size() > 1 && !waves[1].packs.front()->on_host) task_.start();
  }
  ~Mapper() { cancelled_ = true; }
  Mapper(const Mapper&) = delete;
  Mapper& operator=(const Mapper&) = delete;

  void wait_for(Call& call, std::size_t wave) const {
    std::size_t seen = extents_mapped_;
    call.wait("memory on its own GPUs", [&] {
      if (std::exchange(seen, extents_mapped_) != seen) call.note_work();
      return waves_mapped_ > wave || task_.finished();
    });
  }

 private:
  void map() {
    for (const Update& wave : waves_) {
      for (std::span rest = wave.packs; const std::size_t size : wave.extent_sizes) {
        if (cancelled_ || rest.front()->on_host) return;
        allocate_pushed_replicas(pools_, rest.first(size));
        rest = rest.subspan(size);
        ++extents_mapped_;
      }
      ++waves_mapped_;
    }
  }

  Pools& pools_;
  std::span<const Update> waves_;
  std::atomic<std::size_t> extents_mapped_ = 0;
  std::atomic<std::size_t> waves_mapped_ = 0;
  std::atomic<bool> cancelled_ = false;
  /// Last, so that it has finished before the rest is destroyed.
  Task task_{[this] { map(); }};
};

void push_parts(LocalState& local, Call& call, const std::vector<Update>& parts,
                PushSources sources, std::size_t total_bytes) {
  std::size_t bytes_before = 0;
  if (sources.progress) {
    sources.progress = [&, progress = sources.progress](std::size_t done, std::size_t /*of*/) {
      progress(bytes_before + done, total_bytes);
    };
  }
  std::optional<Mapper> mapper;
  call.attempt([&] { mapper.emplace(*local.pools, parts); });
  for (std::size_t index = 0; index < parts.size(); ++index) {
    if (mapper) mapper->wait_for(call, index);
    Push(local, call, parts[index], sources).run();
    bytes_before += parts[index].bytes;
  }
}

}  // namespace

std::vector<std::string> push_update(LocalState& local, Call& call, const Update& update,
                                     const PushSources& sources, bool lent_only) {
  std::vector<std::string> transports;
  const auto note = [&](const std::vector<std::string>& names) {
    std::ranges::copy_if(names, std::back_inserter(transports), [&](const std::string& name) {
      return std::ranges::count(transports, name) == 0;
    });
  };
  try {
    // Each rank's own manifest says which steps follow, so a rank that could not read it must stop
    // the others first.
    const std::size_t bucket = call.fabric().bucket_bytes;
    const bool any_is_cold = call.agree(outgrows_cache(local, update, bucket) ? 1 : 0) != 0;
    if (!sources.lent.by_pack.empty()) note(call.fabric().devices.transport->names());
    // Lent arrays come last, since nothing that may fail must follow the first write to them.
    constexpr std::size_t most_waves = 8;
    const std::vector<Update> parts =
        split(update, lent_only ? &sources.lent : nullptr,
              any_is_cold ? std::max(bucket, update.bytes / most_waves) : unlimited);
    push_parts(local, call, parts, sources, update.bytes);
    for (const Update& part : parts) {
      const Tier& tier = call.fabric().tier(part.packs.front()->on_host);
      note(part.coded ? tier.coding_transport_names : tier.transport_names);
    }
  } catch (...) {
    // A failed call may hold them for good, half written, and a later group must not find them.
    for (const auto& pack : update.packs) {
      if (call.rank() != sources.root) local.directory.remove(pack->id);
    }
    throw;
  }
  for (const auto& pack : update.packs) pack->replicated |= !lent_only;
  return transports;
}

}  // namespace repliq::detail
