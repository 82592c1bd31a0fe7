#pragma once

#include <vector>

#include "net/tcp/address.hpp"
#include "net/tcp/handshake.hpp"
#include "net/tcp/start_clock.hpp"

namespace repliq::detail {

// An all-gather among processes that know only one address, their ranks and the token, and that
// start in any order. Both functions return every rank's card, or throw why the job cannot start.
// They return none if a job that outlives lost ranks is running at that address already.

/// For rank 0, which listens at `local` until all have come.
std::vector<Message> host_rendezvous(const Launch& launch, const Address& address,
                                     const asio::ip::address& local, const Card& own,
                                     StartClock& clock);
/// For the other ranks.
std::vector<Message> attend_rendezvous(const Launch& launch, const Address& address,
                                       const Card& own, StartClock& clock);

}  // namespace repliq::detail
