#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/backoff.hpp"
#include "replication/fetch/order.hpp"
#include "replication/messages.hpp"

namespace repliq::detail {

/// One pack on its way to one of this rank's replicas. Its bytes arrive in order.
struct Fetch {
  Fetch() = default;
  Fetch(const Fetch&) = delete;
  Fetch& operator=(const Fetch&) = delete;
  ~Fetch() { arrival.block.hold_until(arrival.ready); }

  std::shared_ptr<Pack> pack;
  std::size_t replica = 0;
  std::vector<std::shared_ptr<FetchOrder>> orders{};
  /// What a delta may start from, or null.
  std::shared_ptr<Pack> base{};
  /// Its memory, which becomes the pack's when it is whole. On a GPU, what has arrived may still be
  /// queued on the background lane, until that is `ready`.
  Pack::Replica arrival{};
  std::byte* data = nullptr;

  /// None while the owner is being asked.
  int source = no_rank;
  std::size_t asked = 0;
  std::size_t arrived = 0;
  /// Rises with each fresh start, which makes the answers to earlier requests stale.
  std::uint32_t attempt = 0;
  /// Chunks in a row that came whole, though they had a base.
  std::size_t dense_chunks = 0;
  bool urgent = false;
  bool network_only = false;
  bool ended = false;
  Clock::time_point start{};
};

}  // namespace repliq::detail
