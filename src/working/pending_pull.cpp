#include "working/pending_pull.hpp"

#include <algorithm>

#include "memory/array_copy.hpp"
#include "memory/cast.hpp"
#include "memory/digests.hpp"
#include "memory/new_array.hpp"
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
  const Revisions wanted = sources_of(find_stale());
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

PendingPull::Values PendingPull::values_for(const WorkingState::Buffer& buffer) const {
  Values values;
  const Shape& shape = buffer.placement ? buffer.placement->whole : buffer.shape;
  for (const std::string& name : buffer.names) {
    const Revision* array = version_->arrays.find(name);
    if (array == nullptr) continue;
    const bool is_cast = options_.cast && is_castable(array->dtype) && is_castable(buffer.dtype);
    if ((array->dtype != buffer.dtype && !is_cast) || Shape(array->shape) != shape) {
      reject("cannot pull array {}: it is {} in version {} of store {}, and {} in the working copy",
             quote(name), describe(array->dtype, array->shape), version_->number(),
             quote(*version_->store_name), describe(buffer.dtype, shape));
    }
    const auto same = [&](const Value& other) { return id_of(*other.array) == id_of(*array); };
    if (std::ranges::any_of(values, same)) continue;
    values.push_back({array, portions_of(*replicator_, *array,
                                         buffer.placement ? &buffer.placement->box : nullptr)});
  }
  const auto required = std::ranges::find_if_not(buffer.names, is_unsaved);
  if (values.empty() && required != buffer.names.end()) version_->fail_to_find(*required);
  return values;
}

std::vector<bool> PendingPull::find_stale() const {
  std::vector<bool> stale(values_.size());
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    const Values& values = values_[buffer];
    stale[buffer] =
        !values.empty() && (options_.everything || !*copy_->valid || values.size() > 1 ||
                            copy_->buffers[buffer].holds != id_of(*values[0].array));
  }
  for (const Overlap& overlap : copy_->overlaps) {
    if (std::ranges::none_of(overlap.members,
                             [&](std::size_t buffer) -> bool { return stale[buffer]; }))
      continue;
    for (const std::size_t buffer : overlap.members) stale[buffer] = !values_[buffer].empty();
  }
  return stale;
}

Revisions PendingPull::sources_of(const std::vector<bool>& buffers) const {
  Revisions sources;
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    if (!buffers[buffer]) continue;
    for (const Value& value : values_[buffer]) {
      for (const Portion& portion : value.portions) sources.push_back(portion.values);
    }
  }
  return sources;
}

std::size_t PendingPull::source_of(const Revision& value) const {
  return options_.stage_on_host ? replica_near(*value.pack, copy_->device) : replica_;
}

std::shared_ptr<FetchOrder> PendingPull::order(const Revisions& values, bool urgent) const {
  const std::size_t target = options_.stage_on_host ? local_.host_replica() : replica_;
  Revisions missing = values;
  std::erase_if(missing, [&](const Revision* value) {
    return value->pack->replicas[source_of(*value)].filled.load();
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

Array PendingPull::staged(std::size_t buffer, const Value& value, Stream stream) const {
  // A single portion is looked at where it lies, and several are put together in host memory.
  const Revision* only = value.portions.size() == 1 ? value.portions[0].values : nullptr;
  const Device device = only != nullptr ? only->pack->device_of(source_of(*only)) : Device{};
  const WorkingState::Buffer& target = copy_->buffers[buffer];
  const Array values =
      read_portions(local_, value.portions, value.array->dtype, target.shape, device, &stream);
  return values.dtype() == target.dtype ? values
                                        : cast_values(*local_.pools, values, target.dtype, stream);
}

void PendingPull::require_equal(std::size_t tied_buffer) const {
  const Values& tied = values_[tied_buffer];
  const Queue queue = local_.backend().queue(copy_->device, Lane::download);
  const auto digest = [&](const Value& value) {
    return digest_values(*local_.pools, staged(tied_buffer, value, queue.stream), queue.stream);
  };
  const std::uint64_t first = digest(tied.front());
  for (const Value& other : std::span(tied).subspan(1)) {
    if (digest(other) == first) continue;
    reject(
        "cannot pull arrays {} and {}: they are tied in the working copy, and differ in version {} "
        "of store {}",
        quote(tied.front().array->name), quote(other.array->name), version_->number(),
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
    return staged(buffer, values_[buffer][0], queue.stream);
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
        quote(values_[*other][0].array->name), quote(values_[buffer][0].array->name),
        version_->number(), quote(*version_->store_name));
  }
}

std::vector<std::size_t> PendingPull::wait() {
  copy_->require_idle();
  if (copy_->exchanges != exchanges_)
    reject("the working copy was pulled or committed after this pull began; stage a new one");

  // The working copy may have been zeroed or invalidated since this began.
  std::vector<std::size_t> stale;
  const std::vector<bool> is_stale = find_stale();
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    if (!is_stale[buffer]) continue;
    copy_->buffers[buffer].array.require_valid();
    stale.push_back(buffer);
  }
  wait_for_values(sources_of(is_stale));
  for (const std::size_t buffer : stale) {
    if (values_[buffer].size() > 1) require_equal(buffer);
  }
  for (const Overlap& overlap : copy_->overlaps) {
    if (std::ranges::any_of(overlap.members,
                            [&](std::size_t buffer) -> bool { return is_stale[buffer]; }))
      require_consistent(overlap);
  }
  return stale;
}

std::uint64_t PendingPull::apply(Stream stream) {
  local_.backend().refuse_capture({copy_->device, stream});
  const std::vector<std::size_t> stale = wait();
  write(stale, stream);
  for (const std::size_t index : stale)
    copy_->buffers[index].holds = id_of(*values_[index][0].array);
  ++copy_->exchanges;
  *copy_->valid = true;
  local_.pools->give_back_freed();
  return version_->number();
}

void PendingPull::write(const std::vector<std::size_t>& stale, Stream stream) {
  PortionCopy copy(local_, copy_->device);
  for (const std::size_t index : stale) {
    const WorkingState::Buffer& buffer = copy_->buffers[index];
    for (const Portion& portion : values_[index][0].portions)
      copy.add(buffer.array, portion, source_of(*portion.values), buffer.overlap.has_value());
  }
  copy.prepare();
  try {
    copy.run(stream);
  } catch (...) {
    copy_->invalidate();
    throw;
  }
}

}  // namespace repliq::detail
