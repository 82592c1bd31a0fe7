#include "model/pack.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "memory/batch_copy.hpp"
#include "memory/digests.hpp"

namespace repliq::detail {

Pack::Pack(std::shared_ptr<Pools> pools, std::uint64_t id, int home)
    : id(id),
      on_host(home == host_home),
      home(home),
      replicas(pools->backend().is_host() ? 1 : pools->places()),
      pools_(std::move(pools)) {
  if (on_host) this->home = static_cast<int>(host_replica());
  pools_->loans().purge();
  if (ForkedChildren* children = pools_->children()) {
    children->purge_now_and_then();
    forks_before_ = children->forks();
  }
}

void Pack::free_gpu_replicas() noexcept {
  Backend& backend = pools_->backend();
  // A write to one replica may be a read of another, so each is held for all of them.
  for (std::size_t index = 0; index < replicas.size(); ++index) {
    Replica& replica = replicas[index];
    holds_.add(replica.ready);
    if (replica.writer) holds_.add(record_or_never(backend, *replica.writer));
    if (replica.used_on_default_stream) {
      replica.block.hold_until(record_or_never(backend, {device_of(index)}));
    }
  }
  for (std::size_t index = 0; index < host_replica(); ++index) {
    Replica& replica = replicas[index];
    holds_.apply_to(replica.block);
    if (replica.block) pools_->note_freed(device_of(index), replica.block.size());
    replica.filled = replica.used_on_default_stream = false;
    replica.block = {};
    replica.loan = nullptr;
  }
}

Pack::~Pack() {
  free_gpu_replicas();
  Replica& host = replicas.back();
  holds_.apply_to(host.block);
  if (pools_->arena() != nullptr && host.block)
    host.block.hold_until(pools_->arena()->returned(host.block.data()));
  if (ForkedChildren* children = pools_->children()) {
    children->keep(forks_before_, std::move(host.loan));
    children->keep(forks_before_, std::move(host.block));
  } else if (host.loan) {
    pools_->loans().add(std::move(host.loan), holds_.take());
  }
}

const Revision& Pack::add_revision(std::string_view name, std::span<const std::int64_t> shape,
                                   DType dtype, std::size_t offset, std::size_t bytes) {
  auto* record = static_cast<Revision*>(
      records_.allocate(sizeof(Revision) + shape.size_bytes() + name.size(), alignof(Revision)));
  auto* extents = reinterpret_cast<std::int64_t*>(record + 1);
  auto* text = reinterpret_cast<char*>(extents + shape.size());
  for (std::size_t dim = 0; dim < shape.size(); ++dim) extents[dim] = shape[dim];
  name.copy(text, name.size());
  if (array_name.empty()) array_name = {text, name.size()};
  return *new (record)
      Revision{{text, name.size()}, {extents, shape.size()}, dtype, offset, bytes, this};
}

std::pair<const Revision&, Keeper> Pack::alias(const Revision& revision) {
  struct Record {
    Revision revision;
    std::string name;
    Shape shape;
    std::shared_ptr<Pack> pack;
  };
  auto record = std::make_shared<Record>(
      Record{revision, std::string(revision.name), revision.shape, shared_from_this()});
  record->revision.name = record->name;
  record->revision.shape = record->shape;
  record->revision.pack = this;
  return {record->revision, Keeper(record, this)};
}

void Pack::fill_remaining_replicas() {
  if (on_host) return;
  const std::size_t count = device_replicas();
  std::size_t previous = 0;
  while (!replicas[previous].filled) ++previous;
  for (std::size_t step = 1; step < count; ++step) {
    const std::size_t next = (previous + 1) % count;
    if (!replicas[next].filled) {
      std::size_t from = previous;
      for (std::size_t other = 0; other < count; ++other) {
        const bool same_gpu = device_of(other).ordinal() == device_of(next).ordinal();
        if (same_gpu && replicas[other].filled) from = other;
      }
      copy_between(from, replicas[next], next);
    }
    previous = next;
  }
}

std::shared_ptr<Pack> Pack::stand_in(int home_device) const {
  auto twin = std::make_shared<Pack>(pools_, id, home_device);
  twin->owner = owner;
  twin->bytes = bytes;
  twin->footprint = footprint;
  twin->array_name = array_name;
  return twin;
}

std::shared_ptr<Pack> Pack::slice(const Revision& array, const Box& box) {
  Cut cut = Cut::of(array.dtype, array.shape, box);
  const std::uint64_t key = cut.key();
  const std::lock_guard lock(slices_mutex_);
  if (const auto known = slices_.find(key); known != slices_.end()) return known->second;
  auto slice = std::make_shared<Pack>(pools_, id + key, host_home);
  slice->owner = owner;
  slice->store = store;
  slice->type = type;
  slice->bytes = cut.bytes();
  slice->footprint = round_up(slice->bytes, block_alignment);
  slice->knows_values = false;
  const Revision& record = slice->add_revision(array_name, box.shape, array.dtype, 0, slice->bytes);
  slice->slicing = std::make_unique<Slicing>(Slicing{box, std::move(cut), key, bytes, &record});
  return slices_[key] = std::move(slice);
}

Packs Pack::filled_slices() const {
  const std::lock_guard lock(slices_mutex_);
  Packs filled;
  for (const auto& [key, slice] : slices_) {
    if (slice->filled_replica()) filled.push_back(slice);
  }
  return filled;
}

std::optional<std::uint64_t> Pack::Value::final_digest() const {
  return queued ? queued->get()[position] : digest;
}

std::optional<std::uint64_t> Pack::digest_at_commit(const Revision& revision) const {
  if (revision.bytes == 0 || !knows_values) return std::nullopt;
  const auto value = std::ranges::lower_bound(values, revision.offset, {}, &Value::offset);
  if (value == values.end() || value->offset != revision.offset) return std::nullopt;
  return value->final_digest();
}

std::optional<std::size_t> Pack::filled_replica(std::size_t preferred) const noexcept {
  if (replicas[preferred].filled) return preferred;
  std::optional<std::size_t> found;
  for (std::size_t index = 0; index < replicas.size(); ++index) {
    const bool same_gpu =
        index != host_replica() && device_of(index).ordinal() == device_of(preferred).ordinal();
    if (replicas[index].filled && (!found || same_gpu)) found = index;
  }
  return found;
}

void Pack::offer(std::size_t replica, Replica& whole) noexcept {
  Replica& own = replicas[replica];
  const std::lock_guard lock(offers_);
  if (own.filled) return;
  own.loan = std::move(whole.loan);
  if (!own.loan) own.block = std::move(whole.block);
  own.finish_writing(whole.ready);
}

void Pack::copy_to(std::size_t replica) {
  // Another thread may fill the replica at any moment, so one answer decides both questions.
  const std::size_t source = filled_replica(replica).value();
  if (source == replica) return;
  Replica copy;
  const auto hold = [&](const Event& event) {
    copy.block.hold_until(event);
    hold_until(event);
  };
  try {
    copy_between(source, copy, replica);
  } catch (...) {
    if (copy.writer) hold(record_or_never(pools_->backend(), *copy.writer));
    throw;
  }
  offer(replica, copy);
  if (copy.block) hold(copy.ready);  // Another thread was first.
}

void Pack::copy_between(std::size_t from, Replica& target, std::size_t to) {
  Backend& backend = pools_->backend();
  if (bytes == 0) return target.finish_writing(nullptr);
  const Replica& source = replicas[from];
  const bool up = from == host_replica();
  const bool down = to == host_replica();
  const Queue queue = down ? backend.queue(device_of(from), Lane::download)
                           : backend.queue(device_of(to), up ? Lane::upload : Lane::peer);
  if (!target.block) target.block = pools_->replicas(device_of(to)).allocate_lasting(footprint);
  target.writer = queue;
  backend.order_after(queue, source.ready);
  if (up || down) {
    BatchCopy copy(*pools_, up ? BatchCopy::Direction::unpack : BatchCopy::Direction::pack);
    copy.add((up ? target : source).data(), copy.on_host({(up ? source : target).data(), bytes}));
    return target.finish_writing(copy.launch(queue));
  }
  backend.copy(target.data(), queue.device, {source.data(), bytes}, device_of(from), queue);
  target.finish_writing(backend.record(queue));
}

Revisions stored_values(Revisions arrays) {
  if (std::ranges::none_of(arrays, [](const Revision* array) { return is_sharded(*array); }))
    return arrays;
  Revisions values;
  for (const Revision* array : arrays)
    for_each_stored(*array, [&](const Revision& stored) { values.push_back(&stored); });
  return values;
}

void sort_as_allocated(Packs& packs) {
  std::ranges::sort(packs, {},
                    [](const auto& pack) { return std::pair(pack->is_small(), pack->id); });
}

void allocate_together(Pools& pools, std::span<const std::shared_ptr<Pack>> packs,
                       std::size_t replica) {
  std::size_t total = 0;
  for (const auto& pack : packs) total += pack->footprint;
  Block rest = pools.replicas(packs.front()->device_of(replica)).allocate_lasting(total);
  for (const auto& pack : packs) {
    Block after = rest.split(pack->footprint);
    pack->replicas[replica].block = std::exchange(rest, std::move(after));
  }
}

void allocate_pushed_replicas(Pools& pools, std::span<const std::shared_ptr<Pack>> packs) {
  const Pack& first = *packs.front();
  const std::size_t end = first.on_host ? first.replicas.size() : first.device_replicas();
  for (std::size_t index = first.pushed_replica(); index < end; ++index) {
    const Pack::Replica& replica = first.replicas[index];
    if (!replica.filled && !replica.block) allocate_together(pools, packs, index);
  }
}

std::shared_ptr<Storage> make_ready_on_gpu(Pools& pools, Keeper pack, const Device& device,
                                           const Stream* stream) {
  Pack::Replica& replica = pack->replicas[device.index()];
  if (stream != nullptr) {
    pools.backend().order_after({device, *stream}, replica.ready);
    return lease_to_queue(std::move(pack), pools.shared_backend(), {device, *stream});
  }
  wait(replica.ready);
  if (!replica.used_on_default_stream) replica.used_on_default_stream = true;
  return pack;
}

}  // namespace repliq::detail
