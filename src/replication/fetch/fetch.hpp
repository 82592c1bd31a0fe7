#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "codec/coders.hpp"
#include "replication/fetch/order.hpp"
#include "replication/messages.hpp"

namespace repliq::detail {

/// One pack on its way to one of this rank's replicas. Its bytes arrive in order.
struct Fetch {
  Fetch() = default;
  Fetch(const Fetch&) = delete;
  Fetch& operator=(const Fetch&) = delete;
  ~Fetch() { arrival.block.hold_until(arrival.ready); }

  /// Makes the answers to earlier requests stale. One that is being decoded could otherwise write
  /// wrong values over the right ones.
  void start_afresh() {
    ++attempt;
    for (const auto& each : std::exchange(decodings, {})) {
      if (const auto job = each.lock()) job->cancel();
    }
  }

  std::shared_ptr<Pack> pack;
  std::size_t replica = 0;
  std::vector<std::shared_ptr<FetchOrder>> orders{};
  /// The pack that steps may start from. Only a chunk that is being decoded holds it.
  std::uint64_t base = no_pack;
  /// Set once a chunk could not be decoded.
  bool raw_only = false;
  std::vector<std::weak_ptr<CodingJob>> decodings{};
  /// Its memory, which becomes the pack's when it is whole. On a GPU, what has arrived may still be
  /// queued on the background lane, until that is `ready`.
  Pack::Replica arrival{};
  std::byte* data = nullptr;

  /// None while the owner is being asked.
  int source = no_rank;
  std::size_t asked = 0;
  std::size_t arrived = 0;
  /// Rises with each fresh start.
  std::uint32_t attempt = 0;
  bool urgent = false;
  bool network_only = false;
  /// Whether any of its bytes have come from a relay.
  bool is_relayed = false;
  /// For a slice, the digest that its relay says it has, or 0.
  std::uint64_t relayed_digest = 0;
  bool ended = false;
};

}  // namespace repliq::detail
