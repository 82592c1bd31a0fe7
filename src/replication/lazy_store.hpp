#pragma once

#include "replication/store_state.hpp"

namespace repliq::detail {

/// A store whose versions are only announced, and whose arrays are fetched by those who read them.
std::shared_ptr<StoreState> make_lazy_store(const std::shared_ptr<Replicator>& replicator,
                                            std::string_view name, const StoreOptions& options);

}  // namespace repliq::detail
