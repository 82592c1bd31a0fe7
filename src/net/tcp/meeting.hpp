#pragma once

#include <memory>
#include <vector>

#include "net/tcp/network.hpp"
#include "net/tcp/start_clock.hpp"

// The steps of a start-up at a rendezvous address.
namespace repliq::detail {

struct Listening {
  std::unique_ptr<Network> network;
  /// With the network's address.
  Card card;
};

Binding bind_for_job(const Launch& launch, StartClock& clock);
Listening listen_as(Card own, std::string_view token, const Binding& binding);
/// Returns every rank's card, or none if a job that outlives lost ranks is running there already.
std::vector<Message> meet_at_address(const Launch& launch, const Card& own, StartClock& clock);

}  // namespace repliq::detail
