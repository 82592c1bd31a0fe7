#include "working/pending_pull.hpp"

#include <algorithm>
#include <map>

#include "memory/array_copy.hpp"
#include "memory/digests.hpp"
#include "memory/new_array.hpp"
#include "memory/parallel_copy.hpp"
#include "replication/service.hpp"

namespace repliq::detail {

PendingPull::PendingPull(std::shared_ptr<WorkingState> copy, std::shared_ptr<Replicator> replicator,
                         VersionRef version, const PullOptions& options)
    : copy_(std::move(copy)),
      replicator_(std::move(replicator)),
      local_(*copy_->local),
      version_(std::move(version)),
      options_(options),
      replica_(local_.replica_of(copy_->device)),
      exchanges_(copy_->exchanges) {
  copy_->require_idle();
  for (const WorkingState::Buffer& buffer : copy_->buffers) values_.push_back(values_for(buffer));
  const bool may_use_host = options.stage_on_host && !copy_->device.is_host();
  Revisions for_device;
  Revisions for_host;
  const std::vector<bool> is_stale = find_stale();
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    if (!is_stale[buffer]) continue;
    for (const Revision* value : values_[buffer]) {
      const bool absent = value->pack->filled_replica(replica_) == nullptr;
      (may_use_host && absent ? for_host : for_device).push_back(value);
    }
  }
  order_ = order_replicas(*replicator_, version_, for_device, {replica_}, false);
  if (for_host.empty()) return;
  background_.emplace([this, for_host] { stage_on_host(for_host); }).start();
}

Revisions PendingPull::values_for(const WorkingState::Buffer& buffer) const {
  Revisions values;
  for (const std::string& name : buffer.names) {
    const Revision* value = version_->arrays.find(name);
    if (value == nullptr) continue;
    if (value->dtype != buffer.dtype || Shape(value->shape) != buffer.shape) {
      reject("cannot pull array {}: it is {} in version {} of store {}, and {} in the working copy",
             quote(name), describe(value->dtype, value->shape), version_->number(),
             quote(*version_->store_name), describe(buffer.dtype, buffer.shape));
    }
    const auto same = [&](const Revision* other) { return id_of(*other) == id_of(*value); };
    if (std::ranges::none_of(values, same)) values.push_back(value);
  }
  const auto required = std::ranges::find_if_not(buffer.names, is_unsaved);
  if (values.empty() && required != buffer.names.end()) version_->fail_to_find(*required);
  return values;
}

std::vector<bool> PendingPull::find_stale() const {
  std::vector<bool> stale(values_.size());
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    const Revisions& values = values_[buffer];
    stale[buffer] =
        !values.empty() && (options_.everything || !*copy_->valid || values.size() > 1 ||
                            copy_->buffers[buffer].holds != id_of(*values[0]));
  }
  for (const Overlap& overlap : copy_->overlaps) {
    if (std::ranges::none_of(overlap.members,
                             [&](std::size_t buffer) -> bool { return stale[buffer]; }))
      continue;
    for (const std::size_t buffer : overlap.members) stale[buffer] = !values_[buffer].empty();
  }
  return stale;
}

void PendingPull::stage_on_host(const Revisions& absent) {
  Pools& pools = *local_.pools;
  const Queue queue = pools.backend().queue(copy_->device, Lane::download);
  std::map<const Pack*, Revisions> by_pack;
  for (const Revision* value : absent) by_pack[value->pack].push_back(value);
  for (auto first = by_pack.begin(); first != by_pack.end() && !cancelled_;) {
    Packs stand_ins;
    std::size_t bytes = 0;
    for (auto next = first; next != by_pack.end(); ++next) {
      const Pack& pack = *next->first;
      if ((bytes += pack.footprint) > local_.settings.bucket_bytes && next != first) break;
      stand_ins.push_back(pack.stand_in(0));
    }
    const auto order =
        std::make_shared<FetchOrder>(version_, stand_ins, std::vector{replica_}, false);
    replicator_->service->submit(order);
    wait_for_order(*replicator_, order);

    for (std::shared_ptr<Pack>& stand_in : stand_ins) {
      const std::shared_ptr<Pack> pack = std::move(stand_in);
      for (const Revision* value : (first++)->second) {
        Revision fetched = *value;
        fetched.pack = pack.get();
        const Array pinned =
            allocate_array(pools, value->dtype, value->shape, queue, {.kind = MemoryKind::pinned});
        copy_array(pools, pinned,
                   read_revision(pools, fetched, Keeper(pack), queue.device, &queue.stream),
                   queue.stream);
        on_host_[value] = pinned;
      }
    }
  }
}

bool PendingPull::done() const {
  if (background_) {
    replicator_->group->refuse_if_forked("a fetch");
    if (!background_->finished()) return false;
    background_->throw_if_failed();
  }
  return !order_ || replicator_->service->wait_for(*order_, {});
}

Array PendingPull::staged(const Revision& revision, Stream stream) const {
  if (const auto found = on_host_.find(&revision); found != on_host_.end()) return found->second;
  return read_revision(*local_.pools, revision, revision.pack->shared_from_this(), copy_->device,
                       &stream);
}

void PendingPull::require_equal(const Revisions& tied) const {
  const Queue queue = local_.backend().queue(copy_->device, Lane::download);
  const auto digest = [&](const Revision* value) {
    return digest_values(*local_.pools, staged(*value, queue.stream), queue.stream);
  };
  const std::uint64_t first = digest(tied.front());
  for (const Revision* other : std::span(tied).subspan(1)) {
    if (digest(other) == first) continue;
    reject(
        "cannot pull arrays {} and {}: they are tied in the working copy, and differ in version {} "
        "of store {}",
        quote(tied.front()->name), quote(other->name), version_->number(),
        quote(*version_->store_name));
  }
}

/// Lays the values over each other as their arrays lie, and checks that each can still be read.
void PendingPull::require_consistent(const Overlap& overlap) const {
  Pools& pools = *local_.pools;
  const Queue queue = local_.backend().queue(copy_->device, Lane::download);
  std::vector<std::size_t> members = overlap.members;
  std::erase_if(members, [&](std::size_t buffer) { return values_[buffer].empty(); });
  if (members.size() < 2) return;
  const auto value_of = [&](std::size_t buffer) {
    return staged(*values_[buffer][0], queue.stream);
  };

  const Array& first = copy_->buffers[members[0]].array;
  const bool first_covers_all = first.contiguous() && first.bytes() == overlap.extent.size();
  const Array image =
      first_covers_all ? value_of(members[0])
                       : allocate_array(pools, DType::u8, {std::ssize(overlap.extent)}, queue, {});
  const auto view_of = [&](std::size_t buffer) {
    const Array& array = copy_->buffers[buffer].array;
    auto* start =
        const_cast<std::byte*>(bytes_of(image)) + (bytes_of(array) - overlap.extent.data());
    Array view =
        Array::borrow(start, array.dtype(), array.shape(), image.device(), array.strides());
    ArrayAccess::set_storage(view, ArrayAccess::storage(image));
    return view;
  };
  // The first is written last, and so is the one that is sure to be right.
  for (auto buffer = members.rbegin(); !first_covers_all && buffer != members.rend(); ++buffer)
    copy_array(pools, view_of(*buffer), value_of(*buffer), queue.stream);
  for (const std::size_t buffer : std::span(members).subspan(1)) {
    if (digest_values(pools, view_of(buffer), queue.stream) ==
        digest_values(pools, value_of(buffer), queue.stream))
      continue;
    const Array& array = copy_->buffers[buffer].array;
    const auto other = std::ranges::find_if(
        members, [&](std::size_t each) { return may_overlap(copy_->buffers[each].array, array); });
    reject(
        "cannot pull arrays {} and {}: they overlap in the working copy, and differ there in "
        "version {} of store {}",
        quote(values_[*other][0]->name), quote(values_[buffer][0]->name), version_->number(),
        quote(*version_->store_name));
  }
}

std::uint64_t PendingPull::apply(Stream stream) {
  copy_->require_idle();
  if (copy_->exchanges != exchanges_)
    reject("the working copy was pulled or committed after this pull began; stage a new one");
  local_.backend().refuse_capture({copy_->device, stream});
  while (background_ && !background_->wait_for(std::chrono::milliseconds(20))) {
    replicator_->group->refuse_if_forked("a fetch");
    replicator_->group->stop_if_interrupted("a pull");
  }
  if (background_) background_->throw_if_failed();
  wait_for_order(*replicator_, order_);

  // The working copy may have been zeroed or invalidated since this began.
  std::vector<std::size_t> stale;
  Revisions on_device;
  const std::vector<bool> is_stale = find_stale();
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    if (!is_stale[buffer]) continue;
    copy_->buffers[buffer].array.require_valid();
    stale.push_back(buffer);
    std::ranges::copy_if(values_[buffer], std::back_inserter(on_device),
                         [&](const Revision* value) { return !on_host_.contains(value); });
  }
  wait_for_order(*replicator_, order_replicas(*replicator_, version_, on_device, {replica_}, true));
  for (const std::size_t buffer : stale) {
    if (values_[buffer].size() > 1) require_equal(values_[buffer]);
  }
  for (const Overlap& overlap : copy_->overlaps) {
    if (std::ranges::any_of(overlap.members,
                            [&](std::size_t buffer) -> bool { return is_stale[buffer]; }))
      require_consistent(overlap);
  }

  try {
    ParallelCopy on_host;
    for (const std::size_t index : stale) {
      WorkingState::Buffer& buffer = copy_->buffers[index];
      const Array value = staged(*values_[index][0], stream);
      if (copy_->device.is_host() && buffer.array.contiguous() && !buffer.overlap) {
        on_host.add(static_cast<std::byte*>(buffer.array.mutable_data()),
                    {bytes_of(value), value.bytes()});
      } else {
        copy_array(*local_.pools, buffer.array, value, stream);
      }
      buffer.holds = id_of(*values_[index][0]);
    }
    on_host.run(local_.settings.threads);
  } catch (...) {
    copy_->invalidate();
    throw;
  }
  ++copy_->exchanges;
  *copy_->valid = true;
  return version_->number();
}

}  // namespace repliq::detail
