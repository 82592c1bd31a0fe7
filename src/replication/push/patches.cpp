#include "replication/push/patches.hpp"

#include <algorithm>
#include <atomic>
#include <set>

#include "codec/chunk.hpp"
#include "core/parallel_for.hpp"
#include "group/relay_transport.hpp"
#include "model/packer.hpp"
#include "replication/push/push.hpp"

namespace repliq::detail {
namespace {

/// Small enough to stay in a core's cache from the comparison to the digest.
constexpr std::size_t patch_chunk = mib;

class InPlace final : public Supply {
  bool ready(const Slice& /*slice*/, Queue /*queue*/) override { return true; }
};

std::size_t threads_for_deltas(const LocalState& local, const Pack& pack) {
  return local.backend().is_host() || pack.on_host ? local.settings.threads : 1;
}

Chunk chunk_of(const Update::Patch& patch, std::size_t replica, std::size_t offset) {
  const Pack& pack = *patch.pack;
  return {{pack.replicas[replica].data() + offset, std::min(patch_chunk, pack.bytes - offset)},
          pack.device_of(replica),
          patch.base->replicas[replica].data() + offset,
          pack.element_bytes};
}

/// Says whether every digest was right.
bool apply_patches(LocalState& local, Call& call, const Update& update, MessageReader sent) {
  std::vector<std::tuple<Chunk, ChunkHeader, std::string_view>> all;
  for (const Update::Patch& patch : update.patches) {
    const std::size_t replica = patch.pack->pushed_replica();
    wait(patch.base->replicas[replica].ready);
    for (std::size_t at = 0; at < patch.pack->bytes; at += patch_chunk) {
      const auto header = sent.get<ChunkHeader>();
      all.emplace_back(chunk_of(patch, replica, at), header, sent.get_bytes(header.bytes));
    }
  }
  std::span chunks(all);
  const std::size_t threads = threads_for_deltas(local, *update.patches.front().pack);
  std::atomic<bool> sound = true;
  // In batches, between which this thread tells the other ranks that it is at work.
  for (std::size_t batch = 0; !chunks.empty(); chunks = chunks.subspan(batch)) {
    batch = std::min(chunks.size(), 32 * threads);
    parallel_for(batch, threads, [&](std::size_t index) {
      const auto& [chunk, header, payload] = chunks[index];
      PinnedSlot slot(*local.pools, payload.size());
      payload.copy(reinterpret_cast<char*>(slot.bytes().data()), payload.size());
      if (!decode_chunk(local, chunk, header, slot)) sound = false;
      slot.wait_until_idle();
    });
    call.keep_alive();
  }
  return sound;
}

/// Empty if the pack is better sent whole.
Message encode_patch(LocalState& local, Call& call, const Update::Patch& patch) {
  const Pack& pack = *patch.pack;
  call.wait("copies on its own GPUs", [&] {
    return done(pack.replicas[pack.home].ready) && done(patch.base->replicas[pack.home].ready);
  });
  const std::size_t threads = threads_for_deltas(local, pack);
  MessageWriter chunks;
  const auto put = [&](ConstBytes bytes) { chunks.put_bytes(bytes.data(), bytes.size()); };
  for (std::size_t at = 0, whole_bytes = 0; at < pack.bytes; call.keep_alive()) {
    std::vector<std::pair<std::optional<ChunkHeader>, Block>> batch(
        std::min(ceil_div(pack.bytes - at, patch_chunk), 4 * threads));
    parallel_for(batch.size(), threads, [&](std::size_t index) {
      auto& [header, delta] = batch[index];
      delta = local.pools->pinned().allocate(room_for_delta(patch_chunk));
      header = encode_delta(*local.pools, chunk_of(patch, pack.home, at + index * patch_chunk),
                            delta.data());
    });
    for (const auto& [header, delta] : batch) {
      const Chunk chunk = chunk_of(patch, pack.home, at);
      // An array that starts out dense mostly is, and looking further would cost a pass over it.
      if (!header &&
          (whole_bytes += chunk.bytes.size()) > std::min(pack.bytes / 4, at / 2 + 2 * patch_chunk))
        return {};
      chunks.put(header.value_or(ChunkHeader{chunk.bytes.size()}));
      if (header) {
        put(delta.bytes().first(header->bytes));
      } else {
        chunk.device.is_host() ? put(chunk.bytes)
                               : download(*local.pools, chunk.bytes, chunk.device, put);
      }
      at += chunk.bytes.size();
    }
  }
  return chunks.take();
}

}  // namespace

Message find_patches(LocalState& local, Call& call, Update& update, const Version& base,
                     const Packs& unread) {
  Message chunks;
  std::set<const Pack*> tried;
  std::set<const Pack*> patched;
  for (const Revision* array : update.revisions) {
    // Only large arrays have packs of their own.
    if (array->bytes < small_array_bytes || array->pack->replicated) continue;
    const Revision* old = base.arrays.find(array->name);
    if (old == nullptr || old->bytes != array->bytes) continue;
    // The patches of one push are all for one tier, which has ranks that need a copy.
    const bool on_host = array->pack->on_host;
    if (old->pack->on_host != on_host || call.fabric().tier(on_host).topology.domains() == 1)
      continue;
    if (!update.patches.empty() && update.patches.front().pack->on_host != on_host) continue;
    if (!tried.insert(array->pack).second) continue;
    if (tried.size() == 1) read_sources(local, call, unread, {});
    Update::Patch patch{array->pack->shared_from_this(), old->pack->shared_from_this()};
    const Message coded = encode_patch(local, call, patch);
    if (coded.empty()) continue;
    chunks += coded;
    patched.insert(array->pack);
    update.patches.push_back(std::move(patch));
  }
  std::erase_if(update.packs, [&](const auto& pack) { return patched.contains(pack.get()); });
  return chunks;
}

void deliver_patches(LocalState& local, Call& call, const Update& update, Message chunks,
                     int root) {
  const Topology& topology = call.fabric().tier(update.patches.front().pack->on_host).topology;
  const std::size_t replica = update.patches.front().pack->pushed_replica();
  const int holder = topology.holder(call.rank(), root);
  const bool applies = holder == call.rank() && holder != root;
  Packs packs;
  for (const Update::Patch& patch : update.patches) packs.push_back(patch.pack);

  const std::size_t delta_bytes = call.agree(chunks.size());
  const auto bytes = std::make_shared<Message>(std::move(chunks));
  std::shared_ptr<Transfer> transfer;
  if (holder == call.rank()) {
    call.attempt([&] {
      bytes->resize(delta_bytes);
      auto* start = reinterpret_cast<std::byte*>(bytes->data());
      const RelaySetup on_host{call.rank(),
                               topology,
                               *local.pools,
                               local.pools->backend_of({}),
                               local.traffic(),
                               call.fabric().network,
                               call.fabric().chunk_bytes,
                               false};
      transfer = make_relay_transport(on_host)->prepare({{bytes->size(), root, 0, start, {start}}});
      for (const auto& pack : packs) {
        if (applies) allocate_together(*local.pools, {&pack, 1}, replica);
      }
    });
  }
  call.keep(bytes);
  share_addresses(call, topology, packs, holder);
  call.agree();

  InPlace supply;
  if (transfer) transfer->run(call, supply);
  bool sound = true;
  call.attempt([&] {
    if (applies) sound = apply_patches(local, call, update, MessageReader(*bytes));
  });
  sound = call.agree(sound ? 0 : 1) == 0;

  call.attempt([&] {
    for (const auto& pack : packs) {
      Pack::Replica& first = pack->replicas[replica];
      if (sound && call.rank() != root) first.finish_writing(nullptr);
      if (sound) pack->fill_remaining_replicas();
      if (!sound && call.rank() != root) first.loan = nullptr;
    }
  });
  // A block goes only when no rank has it on loan.
  call.agree();
  if (sound) return;
  for (const auto& pack : packs) {
    if (applies) pack->replicas[replica].block = {};
  }
  const Update whole{update.version, packs, std::vector<std::size_t>(packs.size(), 1)};
  Push(local, call, whole, {root}).run();
}

}  // namespace repliq::detail
