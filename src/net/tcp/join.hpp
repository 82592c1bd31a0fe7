#pragma once

#include <cstdint>
#include <memory>

#include "core/launch.hpp"
#include "net/endpoint.hpp"

namespace repliq::detail {

/// Collective. Finds the other ranks, through the options' all-gather or else at the launch's
/// rendezvous address, and returns an endpoint that reaches them over TCP. A `protocol` other than
/// this build's is for tests.
std::unique_ptr<Endpoint> join_over_tcp(const Launch& launch, const Options& options,
                                        std::optional<std::uint32_t> protocol = {});

}  // namespace repliq::detail
