#include "replication/push/push.hpp"

#include <algorithm>
#include <utility>

namespace repliq::detail {

void share_addresses(Call& call, const Packs& packs, int holder) {
  if (!call.fabric().shared.own) return;
  if (holder == call.rank()) {
    MessageWriter offsets;
    call.attempt([&] {
      for (const auto& pack : packs) {
        if (pack->bytes > 0)
          offsets.put(call.fabric().shared.own->offset_of(pack->replicas[0].data()));
      }
    });
    return call.send(offsets.take(), call.fabric().topology.companions(holder));
  }

  const Message message = call.receive(holder);
  if (message.empty()) return;  // There are no bytes, or the holder has failed.
  call.attempt([&] {
    MessageReader offsets(message);
    for (const auto& pack : packs) {
      if (pack->bytes == 0) continue;
      pack->replicas[0].loan =
          call.fabric().arena_of(holder).borrow(offsets.get<std::size_t>(), pack->bytes);
      call.group().traffic().shared_memory.count({1, 0, pack->bytes});
    }
  });
}

void read_sources(LocalState& local, Call& call, const Packs& packs, const Progress& progress) {
  std::size_t total = 0;
  for (const auto& pack : packs) total += pack->sources.empty() ? 0 : pack->bytes;
  SourceReader reader(*local.pools, packs, local.settings.threads);
  reader.finish([&] {
    call.keep_alive();
    if (progress) progress(reader.bytes_done(), total);
  });
  if (progress) progress(total, total);
}

Push::Push(LocalState& local, Call& call, const Update& update, int root, Progress progress)
    : local_(local), call_(call), update_(update), root_(root), progress_(std::move(progress)) {
  PackRange rest = update.packs;
  for (const std::size_t size : update.extent_sizes) {
    extents_.push_back(rest.first(size));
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
  const int holder = call_.fabric().topology.holder(call_.rank(), root_);
  std::optional<Meter::Use> borrowing;
  if (holder != call_.rank()) borrowing.emplace(local_.traffic().shared_memory);
  if (holder == call_.rank()) call_.attempt([&] { allocate(); });
  share_addresses(call_, update_.packs, holder);
  // Reading starts while the other ranks are still getting ready.
  if (call_.rank() == root_) {
    call_.attempt([&] { reader_.emplace(*local_.pools, update_.packs, local_.settings.threads); });
  }
  call_.agree();

  if (holder == call_.rank()) transfer_->run(call_, *this);
  call_.attempt([&] { finish_locally(); });
  call_.agree();
}

void Push::allocate() {
  const bool is_root = call_.rank() == root_;
  std::vector<Extent> extents;
  for (const PackRange packs : extents_) {
    const Pack& first = *packs.front();
    if (first.home < 0 || first.home >= call_.fabric().devices_of_ranks[root_])
      fail(ErrorCode::transport, "a manifest names a device that its root does not have");
    Extent& extent = extents.emplace_back(Extent{packs.back()->bytes, first.home});
    for (const auto& pack : packs.first(packs.size() - 1)) extent.bytes += pack->footprint;
    extent.array_name = first.array_name;
    if (is_root) extent.source = first.replicas[first.home].data();

    for (std::size_t index = 0; index < first.replicas.size(); ++index) {
      const Pack::Replica& replica = first.replicas[index];
      const bool missing = !replica.filled && !(is_root && static_cast<int>(index) == first.home);
      if (missing) allocate_together(*local_.pools, packs, index);
      const bool is_target =
          missing && call_.fabric().transport->fills(first.device_of(index), root_);
      extent.targets.push_back(is_target ? replica.data() : nullptr);
    }
    call_.keep_alive();
  }
  transfer_ = call_.fabric().transport->prepare(std::move(extents), root_);
  call_.keep(transfer_);
}

void Push::finish_locally() {
  if (reader_) {
    reader_->finish([&] {
      call_.keep_alive();
      report_progress(reader_->bytes_done());
    });
    report_progress(update_.bytes);
  }

  std::vector<Event> copies;
  for (const auto& pack : update_.packs) {
    for (std::size_t index = 0; index < pack->replicas.size(); ++index) {
      Pack::Replica& replica = pack->replicas[index];
      if (!replica.filled && call_.fabric().transport->fills(pack->device_of(index), root_)) {
        replica.finish_writing(nullptr);
      }
    }
    pack->fill_remaining_replicas();
    for (const Pack::Replica& replica : pack->replicas) {
      if (replica.ready) copies.push_back(replica.ready);
    }
  }
  call_.wait("copies on its own GPUs", [&] {
    while (!copies.empty() && done(copies.back())) copies.pop_back();
    return copies.empty();
  });
}

bool Push::ready(const Slice& slice, Queue queue) {
  Backend& backend = local_.backend();
  const std::size_t end = slice.offset + slice.bytes;
  std::vector<Event> writes;
  std::optional<Queue> upload;
  std::size_t start = 0;
  for (const auto& pack : extents_[slice.extent]) {
    if (start >= end) break;
    const Pack::Replica& replica = pack->replicas[pack->home];
    if (start + pack->bytes <= slice.offset) {
      // The slice starts after this pack.
    } else if (!replica.filled) {
      if (!reader_->covers(*pack, std::min(pack->bytes, end - start))) return false;
      upload = replica.writer;
    } else if (writes.empty() || writes.back() != replica.ready) {
      writes.push_back(replica.ready);
    }
    start += pack->footprint;
  }
  if (upload) writes.push_back(backend.record(*upload));
  for (const Event& write : writes) backend.order_after(queue, write);

  supplied_bytes_ += slice.bytes;
  call_.attempt([&] { report_progress(supplied_bytes_); });
  return true;
}

/// Counts the padding between arrays as done too, but never reports more than the payload.
void Push::report_progress(std::size_t done) {
  done = std::min(done, update_.bytes);
  if (progress_ && done > reported_bytes_) progress_(reported_bytes_ = done, update_.bytes);
}

}  // namespace repliq::detail
