#pragma once

#include <memory>

#include "replication/store_state.hpp"
#include "working/state.hpp"

namespace repliq::detail {

/// As WorkingCopy::broadcast.
SyncReport broadcast_working_copy(StoreState& store, const std::shared_ptr<WorkingState>& copy,
                                  int root, Stream stream);

}  // namespace repliq::detail
