#include <utility>

#include <repliq/snapshot.hpp>

#include "model/version.hpp"
#include "replication/portions.hpp"
#include "replication/residency.hpp"
#include "replication/service.hpp"

namespace repliq {
namespace {

ArrayInfo info_of(const detail::Revision& array) {
  return {std::string(array.name), array.dtype, array.shape, array.bytes};
}

std::vector<ArrayInfo> list_of(const detail::Catalog& catalog, bool unsaved) {
  std::vector<ArrayInfo> arrays;
  const std::size_t count = unsaved ? catalog.unsaved() : catalog.size() - catalog.unsaved();
  if (count == 0) return arrays;
  arrays.reserve(count);
  for (const detail::Revision* revision : catalog.sorted()) {
    if (is_unsaved(revision->name) != unsaved) continue;
    arrays.push_back(info_of(*revision));
  }
  return arrays;
}

detail::Portions portions_in(const detail::Replicator& replicator, const detail::Revision& array,
                             const Box& box) {
  detail::require_fit(array.name, box, array.shape);
  return portions_of(replicator, array, &box);
}

Array read_box(const detail::Replicator& replicator, const detail::VersionRef& version,
               std::string_view name, const Box& box, const Device& device, const Stream* stream) {
  const detail::LocalState& local = *replicator.local;
  const std::size_t replica = local.replica_of(device);
  const detail::Revision& array = version->at(name);
  const detail::Portions portions = portions_in(replicator, array, box);
  // What is only to be copied from waits in host memory.
  const bool is_one_value = portions.size() == 1 && !portions[0].window;
  detail::Revisions wanted = values_of(portions);
  std::erase_if(
      wanted, [&](const auto* values) { return !is_one_value && values->pack->filled_replica(); });
  wait_for_order(replicator, order_replicas(replicator, version, wanted,
                                            {is_one_value ? replica : local.host_replica()}, true));
  return read_portions(local, portions, array.dtype, box.shape, device, stream);
}

}  // namespace

Snapshot::Snapshot(std::shared_ptr<detail::Replicator> replicator, detail::VersionRef version)
    : replicator_(std::move(replicator)), version_(std::move(version)) {}

std::uint64_t Snapshot::version() const noexcept { return version_->number(); }

std::uint64_t Snapshot::id() const noexcept { return version_->id; }

std::uint64_t Snapshot::writer_version() const noexcept { return version_->writer_version; }

ArrayInfo Snapshot::info(std::string_view name) const { return info_of(version_->at(name)); }

std::size_t Snapshot::size() const noexcept {
  return version_->arrays.size() - version_->arrays.unsaved();
}

bool Snapshot::contains(std::string_view name) const {
  return version_->arrays.find(name) != nullptr;
}

std::vector<ArrayInfo> Snapshot::list() const { return list_of(version_->arrays, false); }

std::vector<ArrayInfo> Snapshot::list_unsaved() const { return list_of(version_->arrays, true); }

const Metadata& Snapshot::metadata() const noexcept { return *version_->metadata; }

Array Snapshot::get(std::string_view name) const {
  return read(name, replicator_->local->current_device(), nullptr);
}

Array Snapshot::get(std::string_view name, Device device) const {
  return read(name, device, nullptr);
}

Array Snapshot::get(std::string_view name, Device device, Stream stream) const {
  return read(name, device, &stream);
}

Array Snapshot::read(std::string_view name, const Device& device, const Stream* stream) const {
  const std::size_t replica = replicator_->local->replica_of(device);
  const auto [revision, keeper] = version_->arrays.find_with_keeper(name);
  if (revision == nullptr) version_->fail_to_find(name);
  if (!revision->pack->replicas[replica].filled) {
    if (is_sharded(*revision))
      return read_box(*replicator_, version_, name, detail::whole_box(revision->shape), device,
                      stream);
    wait_for_order(*replicator_,
                   order_replicas(*replicator_, version_, {revision}, {replica}, true));
  }
  return read_revision(*replicator_->local->pools, *revision, detail::Keeper(*keeper), device,
                       stream);
}

Array Snapshot::get_box(std::string_view name, const Box& box) const {
  return get_box(name, box, replicator_->local->current_device());
}

Array Snapshot::get_box(std::string_view name, const Box& box, Device device) const {
  return read_box(*replicator_, version_, name, box, device, nullptr);
}

Array Snapshot::get_box(std::string_view name, const Box& box, Device device, Stream stream) const {
  return read_box(*replicator_, version_, name, box, device, &stream);
}

bool Snapshot::is_resident(std::string_view name, Device device) const {
  return is_resident(name, detail::whole_box(version_->at(name).shape), device);
}

bool Snapshot::is_resident(std::string_view name, const Box& box, Device device) const {
  const std::size_t replica = replicator_->local->replica_of(device);
  return std::ranges::all_of(
      portions_in(*replicator_, version_->at(name), box),
      [&](const auto& portion) { return portion.values->pack->replicas[replica].filled.load(); });
}

Prefetch Snapshot::prefetch() const { return prefetch(replicator_->local->current_device()); }

Prefetch Snapshot::prefetch(Device device) const {
  return {replicator_, order_replicas(*replicator_, version_, version_->arrays.set_after(0),
                                      {replicator_->local->replica_of(device)}, false)};
}

Prefetch Snapshot::prefetch(const std::vector<std::string>& names) const {
  return prefetch(names, replicator_->local->current_device());
}

Prefetch Snapshot::prefetch(const std::vector<std::string>& names, Device device) const {
  return {replicator_, order_replicas(*replicator_, version_, revisions_of(*version_, names),
                                      {replicator_->local->replica_of(device)}, false)};
}

Prefetch Snapshot::prefetch_boxes(const std::vector<NamedBox>& boxes, Device device) const {
  detail::Revisions wanted;
  for (const auto& [name, box] : boxes) {
    for (const detail::Portion& portion : portions_in(*replicator_, version_->at(name), box))
      wanted.push_back(portion.values);
  }
  const detail::LocalState& local = *replicator_->local;
  const std::size_t replica = device == Device{} ? local.host_replica() : local.replica_of(device);
  return {replicator_, order_replicas(*replicator_, version_, wanted, {replica}, false)};
}

Prefetch::Prefetch(std::shared_ptr<detail::Replicator> replicator,
                   std::shared_ptr<detail::FetchOrder> order)
    : replicator_(std::move(replicator)), order_(std::move(order)) {}

bool Prefetch::done() const { return !order_ || replicator_->service->wait_for(*order_, {}); }

void Prefetch::wait() const { wait_for_order(*replicator_, order_); }

}  // namespace repliq
