#pragma once

#include <span>
#include <string_view>

#include <repliq/store.hpp>

namespace repliq::detail {

/// Collective: Store::broadcast, under the name of the `action` that ranks must agree on.
SyncReport broadcast_arrays(StoreState& store, std::string_view action,
                            std::span<const NamedArray> arrays, int root, Stream stream);

}  // namespace repliq::detail
