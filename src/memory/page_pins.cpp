#include "memory/page_pins.hpp"

#include "device/host/pages.hpp"

namespace repliq::detail {

std::byte* PagePins::pin(Backend& backend, std::size_t offset, std::size_t bytes) {
  unpin_retired();
  const std::lock_guard lock(mutex_);
  // Each page is pinned alone, so that unpinning one never disturbs a kernel that uses the next.
  for (std::size_t page = offset / huge_page_bytes; page * huge_page_bytes < offset + bytes;
       ++page) {
    if (pins_.contains(page)) continue;
    pins_.emplace(page, Pin{generation(page).load(),
                            backend.pin_pages({pages_ + page * huge_page_bytes, huge_page_bytes})});
  }
  return pages_ + offset;
}

void PagePins::retire(std::size_t offset, std::size_t bytes) noexcept {
  const std::lock_guard lock(mutex_);
  for (std::size_t at = offset; at < offset + bytes; at += huge_page_bytes) {
    pins_.erase(at / huge_page_bytes);
    ++generation(at / huge_page_bytes);
  }
  retirements_seen_ = ++retirements();
}

void PagePins::unpin_retired() noexcept {
  const std::lock_guard lock(mutex_);
  const std::uint32_t now = retirements().load();
  if (std::exchange(retirements_seen_, now) == now) return;
  std::erase_if(pins_, [&](const auto& entry) {
    return entry.second.generation != generation(entry.first).load();
  });
}

}  // namespace repliq::detail
