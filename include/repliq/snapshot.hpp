#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/array.hpp>
#include <repliq/export.hpp>

namespace repliq {

namespace detail {
struct Runtime;
struct Version;
struct Access;
}  // namespace detail

/// Text that travels with a store's arrays, and is saved as a checkpoint's `__metadata__`.
using Metadata = std::map<std::string, std::string>;

/// One version of a whole store, unchanged by later commits. Any thread may read it.
class REPLIQ_API Snapshot {
 public:
  std::uint64_t version() const noexcept;
  /// The number of arrays.
  std::size_t size() const noexcept;
  bool contains(std::string_view name) const;
  /// Every array, sorted by name.
  std::vector<ArrayInfo> list() const;
  const Metadata& metadata() const noexcept;

  /// As Store::get.
  Array get(std::string_view name) const;
  Array get(std::string_view name, Device device) const;
  Array get(std::string_view name, Device device, Stream stream) const;

 private:
  friend class Store;
  friend struct detail::Access;
  Snapshot(std::shared_ptr<detail::Runtime> runtime,
           std::shared_ptr<const detail::Version> version);

  std::shared_ptr<detail::Runtime> runtime_;
  std::shared_ptr<const detail::Version> version_;
};

}  // namespace repliq
