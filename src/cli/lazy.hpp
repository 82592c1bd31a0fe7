#pragma once

#include <string>
#include <vector>

#include <repliq/store.hpp>

// The command's use of lazy stores.
namespace repliq::cli {

/// Collective. Each rank fetches for its first device in its own time, and a sync fills the others.
void fetch_everything(Store& store);

/// Collective. The ways in which any rank has got bytes so far.
std::vector<std::string> transports_used(const Context& context);

}  // namespace repliq::cli
