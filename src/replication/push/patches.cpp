#include "replication/push/patches.hpp"

#include <algorithm>
#include <atomic>

#include "core/parallel_for.hpp"
#include "group/relay_transport.hpp"
#include "memory/staging.hpp"
#include "replication/push/push.hpp"

namespace repliq::detail {
namespace {

/// Small enough to stay in a core's cache from the comparison to the digest.
constexpr std::size_t patch_chunk = mib;
/// In place of a delta's size, before a chunk that is sent whole.
constexpr std::size_t no_delta = 0;

class InPlace final : public Supply {
  bool ready(const Slice& /*slice*/, Queue /*queue*/) override { return true; }
};

std::size_t threads_for_deltas(const LocalState& local) {
  return local.backend().is_host() ? local.settings.threads : 1;
}

/// One chunk of a patch, and what the root sent for it.
struct Chunk {
  const PushPlan::Patch* patch;
  std::size_t offset;
  std::size_t bytes;
  DeltaInfo info;
  std::string_view text;
};

std::vector<Chunk> read_chunks(const PushPlan& plan, MessageReader deltas) {
  std::vector<Chunk> chunks;
  for (const PushPlan::Patch& patch : plan.patches) {
    for (std::size_t at = 0; at < patch.pack->bytes; at += patch_chunk) {
      const std::size_t bytes = std::min(patch_chunk, patch.pack->bytes - at);
      const auto info = deltas.get<DeltaInfo>();
      chunks.push_back(
          {&patch, at, bytes, info, deltas.get_bytes(info.bytes == no_delta ? bytes : info.bytes)});
    }
  }
  return chunks;
}

/// Says whether its digest was right.
bool apply(LocalState& local, const Chunk& chunk) {
  Pools& pools = *local.pools;
  const Device device = chunk.patch->pack->device_of(0);
  const Pack::Replica& base = chunk.patch->base->replicas[0];
  const Bytes target(chunk.patch->pack->replicas[0].data() + chunk.offset, chunk.bytes);
  ConstBytes bytes = std::as_bytes(std::span(chunk.text));
  const Block pinned = pools.pinned().allocate(device.is_host() ? 0 : bytes.size());
  if (pinned)
    bytes = {pinned.data(), chunk.text.copy(reinterpret_cast<char*>(pinned.data()), bytes.size())};
  wait(base.ready);

  if (chunk.info.bytes == no_delta) {
    const Queue queue = pools.backend().queue(device, Lane::background);
    pools.backend().copy(target.data(), device, bytes, Device{}, queue);
    wait(pools.backend().record(queue));
  } else if (DeltaCoder(pools, device, patch_chunk)
                 .apply(target, base.data() + chunk.offset, chunk.patch->width, bytes,
                        chunk.info.digest)) {
    local.traffic().bytes_saved_by_deltas += target.size() - bytes.size();
  } else {
    ++local.traffic().deltas_rejected;
    return false;
  }
  return true;
}

bool apply_all(LocalState& local, Call& call, std::span<const Chunk> chunks) {
  const std::size_t threads = threads_for_deltas(local);
  std::atomic<bool> sound = true;
  // In batches, between which this thread tells the other ranks that it is at work.
  for (std::size_t batch = 0; !chunks.empty(); chunks = chunks.subspan(batch)) {
    batch = std::min(chunks.size(), 32 * threads);
    parallel_for(batch, threads, [&](std::size_t index) {
      if (!apply(local, chunks[index])) sound = false;
    });
    call.keep_alive();
  }
  return sound;
}

}  // namespace

bool PatchWriter::add(const Pack& pack, const Pack& base, std::size_t width) {
  Pools& pools = *local_.pools;
  const Device device = pack.device_of(pack.home);
  const Pack::Replica& now = pack.replicas[pack.home];
  const Pack::Replica& old = base.replicas[pack.home];
  call_.wait("copies on its own GPUs", [&] { return done(now.ready) && done(old.ready); });
  const auto chunk_at = [&](std::size_t at) {
    return ConstBytes(now.data() + at, std::min(patch_chunk, pack.bytes - at));
  };
  const std::size_t threads = threads_for_deltas(local_);

  MessageWriter chunks;
  const auto put = [&](ConstBytes bytes) { chunks.put_bytes(bytes.data(), bytes.size()); };
  std::size_t whole_bytes = 0;
  for (std::size_t at = 0; at < pack.bytes;) {
    std::vector<std::pair<std::optional<DeltaInfo>, Block>> batch(
        std::min(ceil_div(pack.bytes - at, patch_chunk), 4 * threads));
    parallel_for(batch.size(), threads, [&](std::size_t index) {
      auto& [info, delta] = batch[index];
      const std::size_t offset = at + index * patch_chunk;
      delta = pools.pinned().allocate(DeltaCoder::room_for(patch_chunk));
      info = DeltaCoder(pools, device, patch_chunk)
                 .encode(chunk_at(offset), old.data() + offset, width, delta.data());
    });
    for (const auto& [info, delta] : batch) {
      const ConstBytes values = chunk_at(at);
      // An array that starts out dense mostly is, and looking further would cost a pass over it.
      if (!info &&
          (whole_bytes += values.size()) > std::min(pack.bytes / 4, at / 2 + 2 * patch_chunk))
        return false;
      chunks.put(info.value_or(DeltaInfo{no_delta, 0}));
      if (info) {
        put(delta.bytes().first(info->bytes));
      } else {
        device.is_host() ? put(values) : download(pools, values, device, put);
      }
      at += values.size();
    }
    call_.keep_alive();
  }
  const Message text = chunks.take();
  writer_.put_bytes(text.data(), text.size());
  return true;
}

void deliver_patches(LocalState& local, Call& call, const PushPlan& plan, Message deltas,
                     int root) {
  const int holder = call.fabric().topology.holder(call.rank(), root);
  const bool applies = holder == call.rank() && holder != root;
  Packs packs;
  for (const PushPlan::Patch& patch : plan.patches) packs.push_back(patch.pack);

  const std::size_t delta_bytes = call.agree(deltas.size());
  const auto bytes = std::make_shared<Message>(std::move(deltas));
  std::shared_ptr<Transfer> transfer;
  if (holder == call.rank()) {
    call.attempt([&] {
      bytes->resize(delta_bytes);
      auto* start = reinterpret_cast<std::byte*>(bytes->data());
      const RelaySetup on_host{call.rank(),
                               call.fabric().topology,
                               *local.pools,
                               local.pools->backend_of({}),
                               local.traffic(),
                               call.fabric().network,
                               call.fabric().chunk_bytes,
                               false};
      transfer = make_relay_transport(on_host)->prepare({{bytes->size(), 0, start, {start}}}, root);
      for (const auto& pack : packs) {
        if (applies) allocate_together(*local.pools, {&pack, 1}, 0);
      }
    });
  }
  call.keep(bytes);
  share_addresses(call, packs, holder);
  call.agree();

  InPlace supply;
  if (transfer) transfer->run(call, supply);
  bool sound = true;
  call.attempt([&] {
    if (applies) sound = apply_all(local, call, read_chunks(plan, MessageReader(*bytes)));
  });
  sound = call.agree(sound ? 0 : 1) == 0;

  call.attempt([&] {
    for (const auto& pack : packs) {
      Pack::Replica& first = pack->replicas[0];
      if (sound && call.rank() != root) first.finish_writing(nullptr);
      if (sound) pack->fill_remaining_replicas();
      if (!sound && call.rank() != root) first.loan = nullptr;
    }
  });
  // A block goes only when no rank has it on loan.
  call.agree();
  if (sound) return;
  for (const auto& pack : packs) {
    if (applies) pack->replicas[0].block = {};
  }
  const PushPlan whole{plan.version, packs, std::vector<std::size_t>(packs.size(), 1)};
  Push(local, call, whole, root, {}).run();
}

}  // namespace repliq::detail
