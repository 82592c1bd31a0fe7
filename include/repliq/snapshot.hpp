#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/array.hpp>
#include <repliq/box.hpp>
#include <repliq/export.hpp>

namespace repliq {

namespace detail {
class FetchOrder;
struct Replicator;
struct Version;
struct Access;
}  // namespace detail

/// Text that travels with a store's arrays, and is saved as a checkpoint's `__metadata__`.
using Metadata = std::map<std::string, std::string>;

/// An array whose name starts with this travels with its version, but is no part of a checkpoint:
/// it is not listed, checked out or saved, and a pull does not need it. Caches are such arrays.
inline constexpr std::string_view unsaved_prefix = "__unsaved__.";
constexpr bool is_unsaved(std::string_view name) { return name.starts_with(unsaved_prefix); }

/// Arrays on their way to a device. They keep coming if it is dropped.
class REPLIQ_API Prefetch {
 public:
  /// Both throw if a fetch has failed.
  bool done() const;
  void wait() const;

 private:
  friend class Snapshot;
  Prefetch(std::shared_ptr<detail::Replicator> replicator,
           std::shared_ptr<detail::FetchOrder> order);

  std::shared_ptr<detail::Replicator> replicator_;
  std::shared_ptr<detail::FetchOrder> order_;
};

/// One version of a whole store, unchanged by later commits. Any thread may read it. In lazy mode
/// it makes the writer keep that version, so that any array can still be fetched.
class REPLIQ_API Snapshot {
 public:
  std::uint64_t version() const noexcept;
  /// Names the version in every process that has it. Unlike its number, it is the same on all
  /// followers, and does not come again after a restart of their server.
  std::uint64_t id() const noexcept;
  /// The number that its commit returned. On a follower, `version` differs after a restart.
  std::uint64_t writer_version() const noexcept;
  /// The number of arrays that list gives.
  std::size_t size() const noexcept;
  bool contains(std::string_view name) const;
  /// Throws if there is no such array.
  ArrayInfo info(std::string_view name) const;
  /// Every array but the unsaved ones, sorted by name.
  std::vector<ArrayInfo> list() const;
  std::vector<ArrayInfo> list_unsaved() const;
  const Metadata& metadata() const noexcept;

  /// As Store::get.
  Array get(std::string_view name) const;
  Array get(std::string_view name, Device device) const;
  Array get(std::string_view name, Device device, Stream stream) const;
  /// The same for one box of an array, of which no more is fetched. The result is contiguous. If
  /// the box does not lie in one piece on the device, it is a new copy, which is the caller's to
  /// write.
  Array get_box(std::string_view name, const Box& box) const;
  Array get_box(std::string_view name, const Box& box, Device device) const;
  Array get_box(std::string_view name, const Box& box, Device device, Stream stream) const;

  /// Whether the array's bytes, or the box's, are on that device.
  bool is_resident(std::string_view name, Device device) const;
  bool is_resident(std::string_view name, const Box& box, Device device) const;
  /// Starts fetching those arrays, or all, to the thread's current device or to `device`. Once
  /// there, they need no other rank.
  Prefetch prefetch() const;
  Prefetch prefetch(Device device) const;
  Prefetch prefetch(const std::vector<std::string>& names) const;
  Prefetch prefetch(const std::vector<std::string>& names, Device device) const;
  /// With `Device{}` they wait in host memory, as for a pull.
  Prefetch prefetch_boxes(const std::vector<NamedBox>& boxes, Device device) const;

 private:
  friend class Store;
  friend struct detail::Access;
  Snapshot(std::shared_ptr<detail::Replicator> replicator,
           std::shared_ptr<const detail::Version> version);
  Array read(std::string_view name, const Device& device, const Stream* stream) const;

  std::shared_ptr<detail::Replicator> replicator_;
  std::shared_ptr<const detail::Version> version_;
};

}  // namespace repliq
