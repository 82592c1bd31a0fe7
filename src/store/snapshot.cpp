#include <utility>

#include <repliq/snapshot.hpp>

#include "store/runtime.hpp"
#include "store/version.hpp"

namespace repliq {

Snapshot::Snapshot(std::shared_ptr<detail::Runtime> runtime, detail::VersionRef version)
    : runtime_(std::move(runtime)), version_(std::move(version)) {}

std::uint64_t Snapshot::version() const noexcept { return version_->number(); }

std::size_t Snapshot::size() const noexcept { return version_->arrays.size(); }

bool Snapshot::contains(std::string_view name) const {
  return version_->arrays.find(name) != nullptr;
}

std::vector<ArrayInfo> Snapshot::list() const {
  std::vector<ArrayInfo> arrays;
  arrays.reserve(size());
  for (const detail::Revision* revision : version_->arrays.sorted()) {
    arrays.push_back(
        {std::string(revision->name), revision->dtype, revision->shape, revision->bytes});
  }
  return arrays;
}

const Metadata& Snapshot::metadata() const noexcept { return *version_->metadata; }

Array Snapshot::get(std::string_view name) const {
  return read_revision(*runtime_->pools, version_->at(name), runtime_->current_device(), nullptr);
}

Array Snapshot::get(std::string_view name, Device device) const {
  return read_revision(*runtime_->pools, version_->at(name), device, nullptr);
}

Array Snapshot::get(std::string_view name, Device device, Stream stream) const {
  return read_revision(*runtime_->pools, version_->at(name), device, &stream);
}

}  // namespace repliq
