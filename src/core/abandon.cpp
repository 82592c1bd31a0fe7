#include "core/abandon.hpp"

#include <atomic>
#include <utility>

namespace repliq::detail {

void abandon(std::shared_ptr<const void> object) noexcept {
  // A list, rather than a bare leak, so that leak checkers stay useful.
  struct Kept {
    std::shared_ptr<const void> object;
    Kept* next;
  };
  static std::atomic<Kept*> newest = nullptr;
  auto* kept = new Kept{std::move(object), nullptr};  // NOLINT(*-unhandled-exception-at-new)
  kept->next = newest.exchange(kept);
}

}  // namespace repliq::detail
