#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include <repliq/box.hpp>
#include <repliq/transaction.hpp>

#include "replication/store_state.hpp"

namespace repliq::detail {

/// As Store::commit_shards. What `check` throws on one rank, all get.
std::uint64_t commit_shards(StoreState& store, std::span<const Shard> shards, Stream stream,
                            const CommitOptions& options, FunctionRef<void()> check);

}  // namespace repliq::detail
