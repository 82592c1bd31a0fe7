#pragma once

#include <span>
#include <string_view>

#include "replication/store_state.hpp"

namespace repliq::detail {

/// Collective: Store::broadcast, under the name of the `action` that ranks must agree on.
SyncReport broadcast_arrays(StoreState& store, std::string_view action,
                            std::span<const NamedArray> arrays, int root, Stream stream);
/// The change that such a call makes. `arrays` must outlive it.
Publication publication_of(std::span<const NamedArray> arrays, int root, Stream stream);

}  // namespace repliq::detail
