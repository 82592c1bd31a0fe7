#include <utility>

#include <repliq/snapshot.hpp>

#include "model/version.hpp"
#include "replication/residency.hpp"
#include "replication/service.hpp"

namespace repliq {
namespace {

std::vector<ArrayInfo> list_of(const detail::Catalog& catalog, bool unsaved) {
  std::vector<ArrayInfo> arrays;
  const std::size_t count = unsaved ? catalog.unsaved() : catalog.size() - catalog.unsaved();
  if (count == 0) return arrays;
  arrays.reserve(count);
  for (const detail::Revision* revision : catalog.sorted()) {
    if (is_unsaved(revision->name) != unsaved) continue;
    arrays.push_back(
        {std::string(revision->name), revision->dtype, revision->shape, revision->bytes});
  }
  return arrays;
}

}  // namespace

Snapshot::Snapshot(std::shared_ptr<detail::Replicator> replicator, detail::VersionRef version)
    : replicator_(std::move(replicator)), version_(std::move(version)) {}

std::uint64_t Snapshot::version() const noexcept { return version_->number(); }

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
    wait_for_order(*replicator_,
                   order_replicas(*replicator_, version_, {revision}, {replica}, true));
  }
  return read_revision(*replicator_->local->pools, *revision, detail::Keeper(*keeper), device,
                       stream);
}

bool Snapshot::is_resident(std::string_view name, Device device) const {
  const detail::Pack& pack = *version_->at(name).pack;
  return pack.replicas[replicator_->local->replica_of(device)].filled || pack.bytes == 0;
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

Prefetch::Prefetch(std::shared_ptr<detail::Replicator> replicator,
                   std::shared_ptr<detail::FetchOrder> order)
    : replicator_(std::move(replicator)), order_(std::move(order)) {}

bool Prefetch::done() const { return !order_ || replicator_->service->wait_for(*order_, {}); }

void Prefetch::wait() const { wait_for_order(*replicator_, order_); }

}  // namespace repliq
