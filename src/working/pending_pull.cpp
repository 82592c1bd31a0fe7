#include "working/pending_pull.hpp"

#include <algorithm>

#include "memory/array_copy.hpp"
#include "memory/batch_copy.hpp"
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
  const Revisions wanted = values_of(find_stale());
  std::size_t pinned_bytes = 0;
  for (const Revision* value : wanted) {
    if (source_of(*value) != local_.host_replica()) continue;
    pinned_bytes += value->bytes;
    if (!value->pack->replicas.back().filled) host_bytes_ += value->bytes;
  }
  taking_host_memory(host_bytes_, [&] { order_ = order(wanted, false); });
  if (pinned_bytes > 0 && !copy_->device.is_host() && local_.pools->arena() != nullptr)
    background_.emplace([this, wanted] { pin_when_fetched(wanted); }).start();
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

Revisions PendingPull::values_of(const std::vector<bool>& buffers) const {
  Revisions values;
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    if (buffers[buffer])
      values.insert(values.end(), values_[buffer].begin(), values_[buffer].end());
  }
  return values;
}

std::size_t PendingPull::source_of(const Revision& value) const {
  const Pack& pack = *value.pack;
  if (!options_.stage_on_host || value.bytes == 0) return replica_;
  const std::size_t nearest = pack.filled_replica(replica_).value_or(pack.host_replica());
  const bool is_on_this_gpu = pack.device_of(nearest).ordinal() == copy_->device.ordinal();
  return is_on_this_gpu ? nearest : pack.host_replica();
}

std::shared_ptr<FetchOrder> PendingPull::order(const Revisions& values, bool urgent) const {
  const std::size_t target = options_.stage_on_host ? local_.host_replica() : replica_;
  Revisions missing = values;
  std::erase_if(missing, [&](const Revision* value) {
    return value->bytes == 0 || value->pack->replicas[source_of(*value)].filled;
  });
  return order_replicas(*replicator_, version_, missing, {target}, urgent);
}

void PendingPull::pin_when_fetched(const Revisions& values) {
  while (order_ && !cancelled_ &&
         !replicator_->service->wait_for(*order_, std::chrono::milliseconds(20))) {
  }
  for (const Revision* value : values) {
    if (cancelled_) return;
    if (source_of(*value) == local_.host_replica())
      local_.pools->pin(value->pack->bytes_in(local_.host_replica(), *value));
  }
}

bool PendingPull::done() const {
  bool is_done = true;
  taking_host_memory(host_bytes_, [&] {
    if (background_) replicator_->group->refuse_if_forked("a fetch");
    is_done = background_ ? background_->finished()
                          : !order_ || replicator_->service->wait_for(*order_, {});
    if (background_ && is_done) background_->throw_if_failed();
  });
  return is_done;
}

void PendingPull::wait_for_values(const Revisions& values) {
  taking_host_memory(host_bytes_, [&] {
    while (background_ && !background_->wait_for(std::chrono::milliseconds(20))) {
      replicator_->group->refuse_if_forked("a fetch");
      replicator_->group->stop_if_interrupted("a pull");
    }
    if (background_) background_->throw_if_failed();
    wait_for_order(*replicator_, order_);
    wait_for_order(*replicator_, order(values, true));
  });
}

Array PendingPull::staged(const Revision& revision, Stream stream) const {
  Pack& pack = *revision.pack;
  if (revision.bytes == 0)
    return Array::borrow(static_cast<const void*>(nullptr), revision.dtype, revision.shape);
  const Device device = pack.device_of(source_of(revision));
  if (device.is_host()) wait(pack.replicas.back().ready);
  return read_revision(*local_.pools, revision, pack.shared_from_this(), device, &stream);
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
  const Array image = first_covers_all
                          ? value_of(members[0])
                          : allocate_array(pools, DType::u8, {std::ssize(overlap.extent)}, {}, {});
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

  // The working copy may have been zeroed or invalidated since this began.
  std::vector<std::size_t> stale;
  const std::vector<bool> is_stale = find_stale();
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    if (!is_stale[buffer]) continue;
    copy_->buffers[buffer].array.require_valid();
    stale.push_back(buffer);
  }
  wait_for_values(values_of(is_stale));
  for (const std::size_t buffer : stale) {
    if (values_[buffer].size() > 1) require_equal(values_[buffer]);
  }
  for (const Overlap& overlap : copy_->overlaps) {
    if (std::ranges::any_of(overlap.members,
                            [&](std::size_t buffer) -> bool { return is_stale[buffer]; }))
      require_consistent(overlap);
  }

  copy_->device.is_host() ? write_on_host(stale) : write_on_gpu(stale, stream);
  for (const std::size_t index : stale) copy_->buffers[index].holds = id_of(*values_[index][0]);
  ++copy_->exchanges;
  *copy_->valid = true;
  local_.pools->give_back_freed();
  return version_->number();
}

void PendingPull::write_on_host(const std::vector<std::size_t>& stale) try {
  ParallelCopy contiguous;
  for (const std::size_t index : stale) {
    const WorkingState::Buffer& buffer = copy_->buffers[index];
    const Array value = staged(*values_[index][0], {});
    if (buffer.array.contiguous() && !buffer.overlap) {
      contiguous.add(static_cast<std::byte*>(buffer.array.mutable_data()),
                     {bytes_of(value), value.bytes()});
    } else {
      copy_array(*local_.pools, buffer.array, value, {});
    }
  }
  contiguous.run(local_.settings.threads);
} catch (...) {
  copy_->invalidate();
  throw;
}

void PendingPull::write_on_gpu(const std::vector<std::size_t>& stale, Stream stream) {
  BatchCopy from_host(*local_.pools, BatchCopy::Direction::unpack);
  BatchCopy from_gpu(*local_.pools, BatchCopy::Direction::unpack);
  for (const std::size_t index : stale) {
    const Revision& value = *values_[index][0];
    if (value.bytes == 0) continue;
    const std::size_t source = source_of(value);
    const Bytes bytes = value.pack->bytes_in(source, value);
    BatchCopy& batch = source == local_.host_replica() ? from_host : from_gpu;
    batch.add(copy_->buffers[index].array, 0, &batch == &from_host ? batch.on_host(bytes) : bytes);
    batch.follow(value.pack->replicas[source].ready);
    batch.hold(value.pack->shared_from_this());
  }
  for (BatchCopy* batch : {&from_host, &from_gpu}) batch->prepare();
  try {
    for (BatchCopy* batch : {&from_host, &from_gpu}) batch->launch({copy_->device, stream});
  } catch (...) {
    copy_->invalidate();
    throw;
  }
}

}  // namespace repliq::detail
