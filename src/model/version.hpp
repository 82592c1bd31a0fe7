#pragma once

#include <cstdint>
#include <memory>

#include <repliq/snapshot.hpp>

#include "core/fail.hpp"
#include "model/catalog.hpp"

namespace repliq::detail {

/// A whole store at one moment. To hold a pointer to it is to pin it.
struct Version {
  Catalog arrays;
  std::shared_ptr<const Metadata> metadata = std::make_shared<Metadata>();
  /// The version that last changed the metadata.
  std::uint64_t metadata_version = 0;
  std::shared_ptr<const std::string> store_name{};
  /// The size of every pack that was ever written, up to this version.
  std::uint64_t bytes_written = 0;
  /// As Snapshot has them.
  std::uint64_t id = 0;
  std::uint64_t writer_version = 0;

  std::uint64_t number() const noexcept { return arrays.version(); }
  std::int64_t bytes_written_since(const Version& base) const noexcept {
    return static_cast<std::int64_t>(bytes_written - base.bytes_written);
  }
  /// A copy to edit.
  std::shared_ptr<Version> successor(std::uint64_t number) const {
    return std::make_shared<Version>(Version{{arrays, number},
                                             metadata,
                                             metadata_version,
                                             store_name,
                                             bytes_written,
                                             id,
                                             writer_version});
  }
  /// Version 0 of the same store.
  std::shared_ptr<Version> emptied() const {
    return std::make_shared<Version>(Version{.arrays = {}, .store_name = store_name});
  }
  /// Throws if there is no such array.
  const Revision& at(std::string_view name) const {
    const Revision* revision = arrays.find(name);
    if (revision == nullptr) fail_to_find(name);
    return *revision;
  }
  [[noreturn]] void fail_to_find(std::string_view name) const {
    fail(ErrorCode::not_found, "there is no array {} in version {} of store {}", quote(name),
         number(), quote(*store_name));
  }
};

using VersionRef = std::shared_ptr<const Version>;

}  // namespace repliq::detail
