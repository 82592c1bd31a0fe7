#include "store/delta/patches.hpp"

#include <algorithm>
#include <cstring>

#include "comm/mpi_transport.hpp"
#include "memory/staging.hpp"
#include "store/delivery.hpp"

namespace repliq::detail {
namespace {

/// Small enough to stay in a core's cache from the comparison to the digest.
constexpr std::size_t patch_chunk = mib;
/// In place of a delta's size, before a chunk that is sent whole.
constexpr std::size_t no_delta = 0;

class InPlace final : public Supply {
  bool ready(const Slice& /*slice*/, Queue /*queue*/) override { return true; }
};

/// Says whether every digest was right.
bool apply(Runtime& runtime, Call& call, const Shipment::Patch& patch, MessageReader& deltas) {
  Pools& pools = *runtime.pools;
  Pack& pack = *patch.pack;
  const Device device = pack.device_of(0);
  const Pack::Replica& base = patch.base->replicas[0];
  const Block pinned = pools.pinned().allocate(patch_chunk);
  const Queue queue = pools.backend().queue(device, Lane::background);
  DeltaCoder coder(pools, device, patch_chunk);
  wait(base.ready);

  bool sound = true;
  for (std::size_t at = 0; at < pack.bytes; at += patch_chunk) {
    const Bytes target(pack.replicas[0].data() + at, std::min(patch_chunk, pack.bytes - at));
    const auto info = deltas.get<DeltaInfo>();
    const std::string_view text =
        deltas.get_bytes(info.bytes == no_delta ? target.size() : info.bytes);
    const ConstBytes bytes =
        pinned.bytes().first(text.copy(reinterpret_cast<char*>(pinned.data()), patch_chunk));
    if (info.bytes == no_delta) {
      pools.backend().copy(target.data(), device, bytes, Device{}, queue);
      wait(pools.backend().record(queue));
    } else if (coder.apply(target, base.data() + at, patch.width, bytes, info.digest)) {
      runtime.traffic.bytes_saved_by_deltas += target.size() - bytes.size();
    } else {
      ++runtime.traffic.deltas_rejected;
      sound = false;
    }
    call.keep_alive();
  }
  return sound;
}

}  // namespace

bool PatchWriter::add(const Pack& pack, const Pack& base, std::size_t width) {
  Pools& pools = *runtime_.pools;
  const Device device = pack.device_of(pack.home);
  const Pack::Replica& now = pack.replicas[pack.home];
  const Pack::Replica& old = base.replicas[pack.home];
  call_.wait("copies on its own GPUs", [&] { return done(now.ready) && done(old.ready); });
  const Block pinned = pools.pinned().allocate(DeltaCoder::room_for(patch_chunk));
  DeltaCoder coder(pools, device, patch_chunk);

  MessageWriter chunks;
  const auto put = [&](ConstBytes bytes) { chunks.put_bytes(bytes.data(), bytes.size()); };
  std::size_t whole_bytes = 0;
  for (std::size_t at = 0; at < pack.bytes; at += patch_chunk) {
    const ConstBytes values(now.data() + at, std::min(patch_chunk, pack.bytes - at));
    const std::optional<DeltaInfo> info =
        coder.encode(values, old.data() + at, width, pinned.data());
    // An array that starts out dense mostly is, and looking further would cost a pass over it.
    if (!info &&
        (whole_bytes += values.size()) > std::min(pack.bytes / 4, at / 2 + 2 * patch_chunk))
      return false;
    chunks.put(info.value_or(DeltaInfo{no_delta, 0}));
    if (info) {
      put(pinned.bytes().first(info->bytes));
    } else {
      device.is_host() ? put(values) : download(pools, values, device, put);
    }
    call_.keep_alive();
  }
  const Message text = chunks.take();
  writer_.put_bytes(text.data(), text.size());
  return true;
}

void deliver_patches(Runtime& runtime, Call& call, const Shipment& shipment, Message deltas,
                     int root) {
  const int holder = runtime.topology.holder(call.rank(), root);
  const bool applies = holder == call.rank() && holder != root;
  Packs packs;
  for (const Shipment::Patch& patch : shipment.patches) packs.push_back(patch.pack);

  const std::size_t delta_bytes = call.agree(deltas.size());
  const auto bytes = std::make_shared<Message>(std::move(deltas));
  std::shared_ptr<Transfer> transfer;
  if (holder == call.rank()) {
    call.attempt([&] {
      bytes->resize(delta_bytes);
      auto* start = reinterpret_cast<std::byte*>(bytes->data());
      const MpiTransportSetup on_host{call.rank(),
                                      runtime.topology,
                                      *runtime.pools,
                                      runtime.pools->backend_of({}),
                                      runtime.traffic,
                                      runtime.settings.chunk_bytes,
                                      false};
      transfer = make_mpi_transport(on_host)->prepare({{bytes->size(), 0, start, {start}}}, root);
      for (const auto& pack : packs) {
        if (applies) allocate_together(*runtime.pools, {&pack, 1}, 0);
      }
    });
  }
  call.keep(bytes);
  share_addresses(runtime, call, packs, holder);
  call.agree();

  InPlace supply;
  if (transfer) transfer->run(call, supply);
  bool sound = true;
  call.attempt([&] {
    MessageReader reader(*bytes);
    for (const Shipment::Patch& patch : shipment.patches) {
      if (applies) sound &= apply(runtime, call, patch, reader);
    }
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
  const Shipment whole{shipment.version, packs, std::vector<std::size_t>(packs.size(), 1)};
  Delivery(runtime, call, whole, root, {}).run();
}

}  // namespace repliq::detail
