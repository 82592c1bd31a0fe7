#include <utility>

#include <repliq/device_local_array.hpp>

#include "core/fail.hpp"
#include "store/broadcast.hpp"

namespace repliq {

DeviceLocalArray::DeviceLocalArray(Context& context, std::string_view name,
                                   const StoreOptions& options)
    : DeviceLocalArray(Store(context, name, options), name) {}

DeviceLocalArray::DeviceLocalArray(Store store, std::string_view name)
    : store_(std::move(store)), name_(name) {}

SyncReport DeviceLocalArray::broadcast(const Array& value, int root, Stream stream) {
  const NamedArray array{name_, value};
  return broadcast_arrays(*store_.state_, "broadcast of " + detail::quote(name_), {&array, 1}, root,
                          stream);
}

}  // namespace repliq
