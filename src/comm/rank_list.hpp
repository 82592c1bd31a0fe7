#pragma once

#include <span>
#include <string>

namespace repliq::detail {

/// "rank 2" or "ranks 0-3, 6", from ranks in ascending order.
std::string name_ranks(std::span<const int> ranks);

}  // namespace repliq::detail
