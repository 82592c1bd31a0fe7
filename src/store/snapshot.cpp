#include <utility>

#include <repliq/snapshot.hpp>

#include "store/lazy/courier.hpp"
#include "store/lazy/residency.hpp"
#include "store/version.hpp"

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

Snapshot::Snapshot(std::shared_ptr<detail::Runtime> runtime, detail::VersionRef version)
    : runtime_(std::move(runtime)), version_(std::move(version)) {}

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
  return read(name, runtime_->current_device(), nullptr);
}

Array Snapshot::get(std::string_view name, Device device) const {
  return read(name, device, nullptr);
}

Array Snapshot::get(std::string_view name, Device device, Stream stream) const {
  return read(name, device, &stream);
}

Array Snapshot::read(std::string_view name, const Device& device, const Stream* stream) const {
  const std::size_t replica = runtime_->replica_of(device);
  const auto [revision, keeper] = version_->arrays.find_with_keeper(name);
  if (revision == nullptr) version_->fail_to_find(name);
  if (!revision->pack->replicas[replica].filled) {
    wait_for_order(*runtime_, order_replicas(*runtime_, version_, {revision}, {replica}, true));
  }
  return read_revision(*runtime_->pools, *revision, detail::Keeper(*keeper), device, stream);
}

bool Snapshot::is_resident(std::string_view name, Device device) const {
  const detail::Pack& pack = *version_->at(name).pack;
  return pack.replicas[runtime_->replica_of(device)].filled || pack.bytes == 0;
}

Prefetch Snapshot::prefetch() const { return prefetch(runtime_->current_device()); }

Prefetch Snapshot::prefetch(Device device) const {
  return {runtime_, order_replicas(*runtime_, version_, version_->arrays.set_after(0),
                                   {runtime_->replica_of(device)}, false)};
}

Prefetch Snapshot::prefetch(const std::vector<std::string>& names) const {
  return prefetch(names, runtime_->current_device());
}

Prefetch Snapshot::prefetch(const std::vector<std::string>& names, Device device) const {
  return {runtime_, order_replicas(*runtime_, version_, revisions_of(*version_, names),
                                   {runtime_->replica_of(device)}, false)};
}

Prefetch::Prefetch(std::shared_ptr<detail::Runtime> runtime,
                   std::shared_ptr<detail::FetchOrder> order)
    : runtime_(std::move(runtime)), order_(std::move(order)) {}

bool Prefetch::done() const { return !order_ || runtime_->courier->wait_for(*order_, {}); }

void Prefetch::wait() const { wait_for_order(*runtime_, order_); }

}  // namespace repliq
