#pragma once

#include <memory>
#include <vector>

#include "group/arena_exchange.hpp"
#include "memory/pools.hpp"

namespace repliq::detail {

/// Frees what the failed calls of a group have left, once nothing can touch it any more.
///
/// A rank that was lost by freezing may wake, and finish a write into the shared memory of its
/// node's other ranks. So each rank has a lock in each of those arenas until it has left the group,
/// or has died.
class Quarantine {
 public:
  /// Collective, before any rank writes another's memory.
  Quarantine(Call& call, std::shared_ptr<Pools> pools, const SharedMemory& shared);
  /// Leaves what is not free yet to a thread of its own.
  ~Quarantine();
  Quarantine(const Quarantine&) = delete;
  Quarantine& operator=(const Quarantine&) = delete;

  /// Once the group has disconnected. `owner` lives longer than the rest.
  void begin(std::vector<std::shared_ptr<const void>> memory, std::shared_ptr<const void> owner);
  bool is_over() const;

 private:
  struct Held;

  std::shared_ptr<Held> held_;
  std::vector<std::shared_ptr<std::byte>> locks_;
};

}  // namespace repliq::detail
