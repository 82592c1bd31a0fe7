#pragma once

#include "replication/store_state.hpp"

namespace repliq::detail {

/// A store whose collective calls put every change on every device.
std::shared_ptr<StoreState> make_immediate_store(const std::shared_ptr<Replicator>& replicator,
                                                 std::string_view name,
                                                 const StoreOptions& options);

}  // namespace repliq::detail
