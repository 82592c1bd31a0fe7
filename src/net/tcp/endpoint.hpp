#pragma once

#include <memory>
#include <vector>

#include "net/endpoint.hpp"
#include "net/membership/membership.hpp"
#include "net/tcp/network.hpp"

namespace repliq::detail {

/// An endpoint for the rank at `rank` among `cards`, whose `network` listens where its card says.
///
/// A rank connects to a peer when it first has something to send. Each tag of payload has a
/// connection of its own in each direction, which is read only when a receive says where to, so
/// TCP's flow control holds a fast sender back and nothing is buffered. Messages share one more.
std::unique_ptr<Endpoint> make_tcp_endpoint(std::unique_ptr<Network> network, int rank,
                                            std::vector<Card> cards, Tenure tenure = {});

}  // namespace repliq::detail
