#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <repliq/array.hpp>
#include <repliq/context.hpp>
#include <repliq/export.hpp>
#include <repliq/store.hpp>

namespace repliq {

/// One array seen from any device: a handle to one name in a store.
class REPLIQ_API DeviceLocalArray {
 public:
  /// Collective. An array in a store of its own, without a value yet.
  explicit DeviceLocalArray(Context& context, std::string_view name = "array",
                            const StoreOptions& options = {});

  const std::string& name() const noexcept { return name_; }
  Store store() const { return store_; }
  bool has_value() const { return store_.contains(name_); }

  /// As Store::get, and faster while the version stays the same. Throws while there is no value.
  Array get() const;
  Array get(Device device) const { return read(device, nullptr); }
  Array get(Device device, Stream stream) const { return read(device, &stream); }

  /// Commits a new value, in any dtype and shape, on the writer. Other ranks see it after sync.
  std::uint64_t update(const Array& value, Stream stream = {}) {
    return store_.set(name_, value, stream);
  }
  /// Collective, as Store::sync.
  SyncReport sync() { return store_.sync(); }
  /// Collective, as Store::broadcast. Ranks other than the root may pass `{}`.
  SyncReport broadcast(const Array& value, int root = 0, Stream stream = {});

 private:
  friend class Store;
  DeviceLocalArray(Store store, std::string_view name);
  Array read(const Device& device, const Stream* stream) const;

  Store store_;
  std::string name_;
  /// Its copies have the same.
  std::uint64_t handle_;
};

}  // namespace repliq
