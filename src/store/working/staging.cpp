#include "store/working/staging.hpp"

#include <algorithm>

#include "memory/array_copy.hpp"
#include "memory/digests.hpp"
#include "memory/new_array.hpp"
#include "memory/parallel_copy.hpp"
#include "store/lazy/courier.hpp"

namespace repliq::detail {

Staging::Staging(std::shared_ptr<WorkingState> copy, VersionRef version, const PullOptions& options)
    : copy_(std::move(copy)),
      runtime_(*copy_->runtime),
      version_(std::move(version)),
      options_(options),
      replica_(runtime_.replica_of(copy_->device)),
      exchanges_(copy_->exchanges) {
  copy_->require_idle();
  for (const WorkingState::Buffer& buffer : copy_->buffers) values_.push_back(values_for(buffer));
  const bool may_use_host = options.stage_on_host && !copy_->device.is_host();
  Revisions for_device;
  Revisions for_host;
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    if (!is_stale(buffer)) continue;
    for (const Revision* value : values_[buffer]) {
      const bool absent = value->pack->filled_replica(replica_) == nullptr;
      (may_use_host && absent ? for_host : for_device).push_back(value);
    }
  }
  order_ = order_replicas(runtime_, version_, for_device, {replica_}, false);
  if (for_host.empty()) return;
  background_ = std::async(std::launch::async, [this, for_host] { stage_on_host(for_host); });
}

Revisions Staging::values_for(const WorkingState::Buffer& buffer) const {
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
  if (values.empty()) version_->fail_to_find(buffer.names.front());
  return values;
}

bool Staging::is_stale(std::size_t buffer) const {
  const Revisions& values = values_[buffer];
  return options_.everything || values.size() > 1 ||
         copy_->buffers[buffer].holds != id_of(*values[0]);
}

void Staging::stage_on_host(const Revisions& absent) {
  Pools& pools = *runtime_.pools;
  const Queue queue = pools.backend().queue(copy_->device, Lane::download);
  for (std::size_t first = 0; first < absent.size() && !cancelled_;) {
    Packs stand_ins;
    for (std::size_t bytes = 0, next = first; next < absent.size(); ++next) {
      const Pack& pack = *absent[next]->pack;
      if ((bytes += pack.footprint) > runtime_.settings.bucket_bytes && next > first) break;
      stand_ins.push_back(pack.stand_in(pack.home));
    }
    const auto order =
        std::make_shared<FetchOrder>(version_, stand_ins, std::vector{replica_}, false);
    runtime_.courier->submit(order);
    wait_for_order(runtime_, order);

    for (std::shared_ptr<Pack>& pack : stand_ins) {
      const Revision& value = *absent[first++];
      Revision fetched = value;
      fetched.pack = pack.get();
      const Array pinned =
          allocate_array(pools, value.dtype, value.shape, queue, {.kind = MemoryKind::pinned});
      copy_array(pools, pinned,
                 read_revision(pools, fetched, std::move(pack), queue.device, &queue.stream),
                 queue.stream);
      on_host_[&value] = pinned;
    }
  }
}

bool Staging::done() const {
  if (background_.valid()) {
    if (background_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    background_.get();
  }
  return !order_ || runtime_.courier->wait_for(*order_, {});
}

Array Staging::staged(const Revision& revision, Stream stream) const {
  if (const auto found = on_host_.find(&revision); found != on_host_.end()) return found->second;
  return read_revision(*runtime_.pools, revision, revision.pack->shared_from_this(), copy_->device,
                       &stream);
}

void Staging::require_equal(const Revisions& tied) const {
  const Queue queue = runtime_.backend().queue(copy_->device, Lane::download);
  const auto digest = [&](const Revision* value) {
    return digest_values(*runtime_.pools, staged(*value, queue.stream), queue.stream);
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

std::uint64_t Staging::apply(Stream stream) {
  copy_->require_idle();
  if (copy_->exchanges != exchanges_)
    reject("the working copy was pulled or committed after this pull began; stage a new one");
  runtime_.backend().refuse_capture({copy_->device, stream});
  while (background_.valid() &&
         background_.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    runtime_.job.stop_if_interrupted("a pull");
  }
  if (background_.valid()) background_.get();
  wait_for_order(runtime_, order_);

  // The working copy may have been zeroed or invalidated since this began.
  std::vector<std::size_t> stale;
  Revisions on_device;
  for (std::size_t buffer = 0; buffer < values_.size(); ++buffer) {
    if (!is_stale(buffer)) continue;
    copy_->buffers[buffer].array.require_valid();
    stale.push_back(buffer);
    std::ranges::copy_if(values_[buffer], std::back_inserter(on_device),
                         [&](const Revision* value) { return !on_host_.contains(value); });
  }
  wait_for_order(runtime_, order_replicas(runtime_, version_, on_device, {replica_}, true));
  for (const std::size_t buffer : stale) {
    if (values_[buffer].size() > 1) require_equal(values_[buffer]);
  }

  try {
    ParallelCopy on_host;
    for (const std::size_t index : stale) {
      WorkingState::Buffer& buffer = copy_->buffers[index];
      const Array value = staged(*values_[index][0], stream);
      if (copy_->device.is_host() && buffer.array.contiguous()) {
        on_host.add(static_cast<std::byte*>(buffer.array.mutable_data()),
                    {bytes_of(value), value.bytes()});
      } else {
        copy_array(*runtime_.pools, buffer.array, value, stream);
      }
      buffer.holds = id_of(*values_[index][0]);
    }
    on_host.run(runtime_.settings.threads);
  } catch (...) {
    copy_->invalidate();
    throw;
  }
  ++copy_->exchanges;
  copy_->valid = true;
  return version_->number();
}

}  // namespace repliq::detail
