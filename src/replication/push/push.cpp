#include "replication/push/push.hpp"

#include <algorithm>
#include <utility>

#include "replication/bases.hpp"

namespace repliq::detail {
namespace {

/// Calls `visit` with each pack that has some of the stripe's bytes from `begin` to `end`, and with
/// where those start and end in the pack. It stops, and says so, when a call returns false.
bool for_each_pack(const Stripe& stripe, std::size_t begin, std::size_t end,
                   FunctionRef<bool(Pack&, std::size_t, std::size_t)> visit) {
  begin += stripe.offset;
  end += stripe.offset;
  for (std::size_t start = 0; const auto& pack : stripe.packs) {
    if (start >= end) break;
    if (start + pack->bytes > begin &&
        !visit(*pack, std::max(begin, start) - start, std::min(pack->bytes, end - start)))
      return false;
    start += pack->footprint;
  }
  return true;
}

}  // namespace

bool share_addresses(Call& call, const Topology& topology, const Packs& packs, int holder) {
  if (!topology.any_shared()) return true;
  if (holder == call.rank()) {
    const std::vector<int> companions = topology.companions(holder);
    if (companions.empty()) return true;
    MessageWriter offsets;
    call.attempt([&] {
      for (const auto& pack : packs) {
        if (pack->bytes > 0)
          offsets.put(call.fabric().shared.own->offset_of(pack->replicas.back().data()));
      }
    });
    call.send(offsets.take(), companions);
    return true;
  }

  const Message message = call.receive(holder);
  if (message.empty())
    return std::ranges::all_of(packs, [](const auto& pack) { return pack->bytes == 0; });
  call.attempt([&] {
    MessageReader offsets(message);
    for (const auto& pack : packs) {
      if (pack->bytes == 0) continue;
      pack->replicas.back().loan =
          call.fabric().arena_of(holder).borrow(offsets.get<std::size_t>(), pack->bytes);
      call.group().traffic().shared_memory.count({1, 0, pack->bytes});
    }
  });
  return true;
}

void read_sources(LocalState& local, Call& call, const Packs& packs, const Progress& progress) {
  std::size_t total = 0;
  std::vector<SourceReader::Part> parts;
  for (const auto& pack : packs) {
    if (pack->sources.empty()) continue;
    if (!pack->replicas[pack->home].block) allocate_together(*local.pools, {&pack, 1}, pack->home);
    parts.push_back({pack.get(), 0, {pack->replicas[pack->home].data(), pack->bytes}});
    total += pack->bytes;
  }
  SourceReader reader(*local.pools, parts, local.settings.threads);
  reader.finish([&] {
    call.keep_alive();
    if (progress) progress(reader.bytes_done(), total);
  });
  for (const auto& pack : packs) pack->sources = {};
  if (progress) progress(total, total);
}

Push::Push(LocalState& local, Call& call, const Update& update, const PushSources& sources)
    : local_(local),
      call_(call),
      update_(update),
      sources_(sources),
      on_host_(!update.packs.empty() && update.packs.front()->on_host),
      tier_(call.fabric().tier(on_host_)),
      transport_((update.coded ? tier_.coding_transport : tier_.transport).get()),
      holder_(tier_.topology.holder(call.rank(), sources.root)) {
  std::span rest = update.packs;
  for (const std::size_t size : update.extent_sizes) {
    Stripe& extent = stripes_.emplace_back(Stripe{rest.first(size), 0, 0, sources.root});
    for (const auto& pack : extent.packs)
      extent.bytes += pack == extent.packs.back() ? pack->bytes : pack->footprint;
    rest = rest.subspan(size);
  }
}

void Push::run() {
  call_.keep(std::make_shared<Packs>(update_.packs));
  const Call::Subject subject(call_, [&] {
    const Packs& packs = update_.packs;
    if (packs.empty()) return std::string();
    return name_arrays(packs.front()->array_name, std::max(update_.arrays, packs.size()));
  });
  std::optional<Meter::Use> borrowing;
  if (holder_ != call_.rank()) borrowing.emplace(local_.traffic().shared_memory);
  if (holder_ == call_.rank()) call_.attempt([&] { allocate(); });
  const bool has_places = share_addresses(call_, tier_.topology, update_.packs, holder_);
  if (!sources_.readers.ranks.empty())
    share_sources(call_, update_.packs, sources_.readers, sources_.root);
  if (has_places) call_.attempt([&] { prepare(); });
  call_.agree();

  if (on_host_ && sources_.lent.before_use) sources_.lent.before_use();
  transfer_->run(call_, *this);
  if (update_.coded && call_.agree(transfer_->is_sound() ? 0 : 1) != 0) resend();
  call_.attempt([&] { finish_locally(); });
  call_.agree();
}

void Push::resend() {
  transport_ = tier_.transport.get();
  call_.attempt([&] {
    std::vector<Extent> extents;
    for (const Stripe& stripe : stripes_) extents.push_back(extent_of(stripe));
    call_.keep(transfer_ = transport_->prepare(std::move(extents)));
  });
  call_.agree();
  transfer_->run(call_, *this);
}

void Push::allocate() {
  std::size_t host_bytes = 0;
  for (const Stripe& extent : stripes_)
    host_bytes += on_host_ || local_.backend().is_host() ? extent.bytes : 0;
  taking_host_memory(host_bytes, [&] {
    for (const Stripe& extent : stripes_) {
      const Pack& first = *extent.packs.front();
      if (!on_host_ && first.home >= call_.fabric().devices_of_ranks[sources_.root])
        fail(ErrorCode::transport, "a manifest names a device that its root does not have");
      allocate_pushed_replicas(*local_.pools, extent.packs);
      call_.keep_alive();
    }
  });
}

std::byte* Push::writable(const Pack& pack, std::size_t replica) const {
  std::byte* const start = pack.replicas[replica].data();
  if (holder_ == call_.rank() || start == nullptr) return start;
  SharedArena& arena = call_.fabric().arena_of(holder_);
  return arena.writable(arena.offset_of(start));
}

Extent Push::extent_of(const Stripe& stripe) const {
  const Pack& first = *stripe.packs.front();
  const bool sends = stripe.sender == call_.rank();
  Extent extent{stripe.bytes, stripe.sender, on_host_ ? 0 : first.home};
  extent.array_name = first.array_name;
  if (sends) extent.source = writable(first, first.home) + stripe.offset;
  if (const auto lent = sources_.lent.by_pack.find(&first); lent != sources_.lent.by_pack.end())
    extent.lent = lent->second;
  extent.type = first.type;
  if (const auto base = update_.bases.find(&first); base != update_.bases.end()) {
    extent.has_base = true;
    const Device device = first.device_of(sends ? first.home : first.pushed_replica());
    extent.base = as_base(base->second, device).from(stripe.offset);
  }

  if (on_host_) {
    const bool is_here =
        extent.lent.empty() && tier_.topology.holder(call_.rank(), stripe.sender) == stripe.sender;
    extent.targets = {is_here ? nullptr : writable(first, first.home) + stripe.offset};
    return extent;
  }
  for (std::size_t index = 0; index < first.device_replicas(); ++index) {
    const bool is_missing =
        !first.replicas[index].filled && !(sends && static_cast<int>(index) == first.home);
    const bool is_target = is_missing && transport_->fills(first.device_of(index), stripe.sender);
    extent.targets.push_back(is_target ? writable(first, index) + stripe.offset : nullptr);
  }
  return extent;
}

void Push::prepare() {
  const Fabric& fabric = call_.fabric();
  stripes_ = deal_out(stripes_, sources_.readers.ranks,
                      transport_->prefers_long_extents() ? ceil_div(fabric.bucket_bytes, 4)
                                                         : 8 * fabric.chunk_bytes);
  std::vector<Extent> extents;
  std::vector<SourceReader::Part> parts;
  for (const Stripe& stripe : stripes_) {
    extents.push_back(extent_of(stripe));
    if (stripe.sender != call_.rank()) continue;
    for_each_pack(stripe, 0, stripe.bytes, [&](Pack& pack, std::size_t begin, std::size_t end) {
      if (!pack.sources.empty())
        parts.push_back({&pack, begin, {writable(pack, pack.home) + begin, end - begin}});
      return true;
    });
  }
  // Reading starts while the other ranks are still getting ready.
  reader_.emplace(*local_.pools, parts, local_.settings.threads);
  // Once lent arrays have been written, a lack of memory could no longer leave them as they were.
  if (!sources_.lent.by_pack.empty()) pin_host_replicas();
  transfer_ = transport_->prepare(std::move(extents));
  call_.keep(transfer_);
}

void Push::pin_host_replicas() {
  if (!on_host_ || local_.backend().is_host()) return;
  taking_host_memory(update_.bytes, [&] {
    for (const auto& pack : update_.packs) {
      if (pack->bytes > 0) local_.pools->pin({pack->replicas.back().data(), pack->bytes});
      call_.keep_alive();
    }
  });
}

void Push::finish_locally() {
  // This overlaps with the reading, and a lack of memory to pin shows before the version is taken.
  pin_host_replicas();
  reader_->finish([&] {
    call_.keep_alive();
    report_progress(reader_->bytes_done());
  });

  std::vector<Event> copies;
  for (const auto& pack : update_.packs) {
    pack->sources = {};
    const std::size_t end = on_host_ ? pack->replicas.size() : pack->device_replicas();
    for (std::size_t index = pack->pushed_replica(); index < end; ++index) {
      const bool has_landed =
          on_host_ || transport_->fills(pack->device_of(index), sources_.root) ||
          (call_.rank() == sources_.root && static_cast<int>(index) == pack->home);
      if (has_landed && !pack->replicas[index].filled)
        pack->replicas[index].finish_writing(nullptr);
    }
    pack->fill_remaining_replicas();
    for (std::size_t index = pack->pushed_replica(); index < end; ++index) {
      if (const Event& ready = pack->replicas[index].ready) copies.push_back(ready);
    }
  }
  call_.wait("copies on its own GPUs", [&] {
    while (!copies.empty() && done(copies.back())) copies.pop_back();
    return copies.empty();
  });
  report_progress(update_.bytes);
}

bool Push::ready(const Slice& slice, Queue queue) {
  Backend& backend = local_.backend();
  std::vector<Event> writes;
  std::optional<Queue> upload;
  const auto is_supplied = [&](Pack& pack, std::size_t /*begin*/, std::size_t end) {
    const Pack::Replica& replica = pack.replicas[pack.home];
    if (!replica.filled) {
      upload = replica.writer;
      return reader_->covers(pack, end);
    }
    if (writes.empty() || writes.back() != replica.ready) writes.push_back(replica.ready);
    return !queue.device.is_host() || done(replica.ready);
  };
  if (!for_each_pack(stripes_[slice.extent], slice.offset, slice.offset + slice.bytes, is_supplied))
    return false;
  if (upload) writes.push_back(backend.record(*upload));
  for (const Event& write : writes)
    local_.pools->backend_of(queue.device).order_after(queue, write);

  supplied_bytes_ += slice.bytes;
  call_.attempt([&] { report_progress(supplied_bytes_); });
  return true;
}

/// Takes the root's share for every reader's. It counts the padding between arrays as done too, but
/// never reports more than the payload.
void Push::report_progress(std::size_t done) {
  if (call_.rank() != sources_.root || !sources_.progress) return;
  done = std::min(done * std::max<std::size_t>(sources_.readers.ranks.size(), 1), update_.bytes);
  if (done > reported_bytes_) sources_.progress(reported_bytes_ = done, update_.bytes);
}

}  // namespace repliq::detail
