#include "replication/portions.hpp"

#include "memory/array_copy.hpp"
#include "memory/cast.hpp"
#include "memory/new_array.hpp"
#include "model/packer.hpp"

namespace repliq::detail {
namespace {

/// Whether a reader that needs some of the values does as well or better with their whole pack.
bool is_read_whole(const Replicator& replicator, const Revision& values) {
  const Pack& pack = *values.pack;
  const bool can_borrow =
      !replicator.follows && replicator.group->fabric().shared.others.contains(pack.owner);
  return values.bytes < small_array_bytes || values.bytes < pack.bytes || pack.filled_replica() ||
         can_borrow;
}

/// For the elements that `wanted` has of the `values`, which lie at `place` in their array.
Portion portion_of(const Replicator& replicator, const Revision& values, const Box& place,
                   const Box& wanted) {
  const Box common = intersection(place, wanted);
  Box source = relative_to(common, place.start);
  const Revision* from = &values;
  if (bits(values.dtype) < 8) {
    Cut::of(values.dtype, place.shape, source);
    Cut::of(values.dtype, wanted.shape, relative_to(common, wanted.start));
  }
  if (common != place && !is_read_whole(replicator, values)) {
    const Packs slices = values.pack->filled_slices();
    const auto around = std::ranges::find_if(
        slices, [&](const auto& each) { return contains(each->slicing->box, source); });
    const std::shared_ptr<Pack> slice =
        around != slices.end() ? *around : values.pack->slice(values, source);
    replicator.local->directory.add(slice);
    source = relative_to(source, slice->slicing->box.start);
    from = slice->slicing->values;
  }
  if (common == wanted && source.shape == Shape(from->shape)) return {from};
  return {from, std::make_shared<Portion::Window>(
                    Portion::Window{source, relative_to(common, wanted.start)})};
}

/// The portion's elements in the filled replica of `device`, ready for the host or for `stream`.
Array source_values(const LocalState& local, const Portion& portion, const Device& device,
                    const Stream* stream) {
  Pack& pack = *portion.values->pack;
  if (device.is_host()) wait(pack.replicas.back().ready);
  const Array values =
      read_revision(*local.pools, *portion.values, pack.shared_from_this(), device, stream);
  return portion.window ? view_of(values, portion.window->source) : values;
}

/// The portion's bytes in a replica, or none if they are not in one stretch.
Bytes stretch_of(const Portion& portion, std::size_t replica) {
  const Revision& values = *portion.values;
  const Bytes all = values.pack->bytes_in(replica, values);
  if (!portion.window) return all;
  const Cut cut = Cut::of(values.dtype, values.shape, portion.window->source);
  return cut.layout.axes.empty() ? all.subspan(cut.offset, cut.layout.run_bytes) : Bytes();
}

}  // namespace

Portions portions_of(const Replicator& replicator, const Revision& array, const Box* box) {
  if (array.bytes == 0 || (box != nullptr && is_empty(*box))) return {};
  if (box == nullptr && !is_sharded(array)) return {{&array}};
  const Box whole = whole_box(array.shape);
  const Box& wanted = box != nullptr ? *box : whole;
  if (!is_sharded(array)) return {portion_of(replicator, array, whole, wanted)};
  Portions portions;
  for (const Part& part : array.pack->parts) {
    if (intersect(part.box, wanted))
      portions.push_back(portion_of(replicator, *part.values, part.box, wanted));
  }
  return portions;
}

Revisions values_of(const Portions& portions) {
  Revisions values;
  for (const Portion& portion : portions) values.push_back(portion.values);
  return values;
}

std::size_t replica_near(const Pack& pack, const Device& device) {
  const std::size_t nearest =
      pack.filled_replica(pack.replica_on(device)).value_or(pack.host_replica());
  return pack.device_of(nearest).ordinal() == device.ordinal() ? nearest : pack.host_replica();
}

void PortionCopy::add(const Array& target, const Portion& portion, std::size_t replica,
                      bool in_turn) {
  Pack& pack = *portion.values->pack;
  std::optional<Array> window;
  const Array& to =
      portion.window ? window.emplace(view_of(target, portion.window->target)) : target;
  const Bytes bytes = stretch_of(portion, replica);
  if (bytes.empty() || to.dtype() != portion.values->dtype ||
      (device_.is_host() && (in_turn || !to.contiguous()))) {
    singles_.push_back({to, portion, replica});
  } else if (device_.is_host()) {
    wait(pack.replicas[replica].ready);
    on_host_.add(static_cast<std::byte*>(to.mutable_data()), bytes);
  } else {
    BatchCopy& batch = replica == pack.host_replica() ? from_host_ : from_gpu_;
    batch.add(to, 0, &batch == &from_host_ ? batch.on_host(bytes) : bytes);
    batch.follow(pack.replicas[replica].ready);
    batch.hold(pack.shared_from_this());
  }
}

void PortionCopy::prepare() {
  if (device_.is_host()) return;
  for (BatchCopy* batch : {&from_host_, &from_gpu_}) batch->prepare();
}

void PortionCopy::run(Stream stream) {
  for (const auto& [target, portion, replica] : singles_) {
    const Device source = portion.values->pack->device_of(replica);
    const Array values = source_values(local_, portion, source, &stream);
    if (values.dtype() == target.dtype()) {
      copy_array(*local_.pools, target, values, stream);
    } else {
      cast_into(*local_.pools, target, values, local_.settings.bucket_bytes / 4, stream);
    }
  }
  on_host_.run(local_.settings.threads);
  for (BatchCopy* batch : {&from_host_, &from_gpu_}) batch->launch({device_, stream});
}

Array read_portions(const LocalState& local, const Portions& portions, DType dtype,
                    const Shape& shape, const Device& device, const Stream* stream) {
  if (portions.size() == 1) {
    const Pack& pack = *portions[0].values->pack;
    const std::size_t replica = pack.replica_on(device);
    if (pack.replicas[replica].filled && !stretch_of(portions[0], replica).empty())
      return source_values(local, portions[0], device, stream);
  }
  const Queue queue{device, stream != nullptr ? *stream : Stream{}};
  Array values = allocate_array(*local.pools, dtype, shape, queue, {});
  PortionCopy copy(local, device);
  for (const Portion& portion : portions) {
    Pack& pack = *portion.values->pack;
    const std::size_t replica = replica_near(pack, device);
    pack.copy_to(replica);
    copy.add(values, portion, replica);
  }
  copy.run(queue.stream);
  if (stream == nullptr) wait(local.pools->backend_of(device).record(queue));
  return values;
}

}  // namespace repliq::detail
