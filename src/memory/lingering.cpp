#include "memory/lingering.hpp"

#include <algorithm>

#include "core/abandon.hpp"

namespace repliq::detail {
namespace {

bool is_over(const std::vector<Event>& work, bool waits = false) noexcept try {
  if (waits) std::ranges::for_each(work, detail::wait);
  return std::ranges::all_of(work, detail::done);
} catch (const std::exception&) {
  return true;  // A GPU that has faulted runs nothing more.
}

}  // namespace

Lingering::~Lingering() {
  for (const auto& [owner, work] : owners_) {
    if (!is_over(work, true)) abandon(owner);
  }
}

void Lingering::add(std::shared_ptr<const void> owner, std::vector<Event> work) {
  if (is_over(work)) return;
  const std::lock_guard lock(mutex_);
  owners_.emplace_back(std::move(owner), std::move(work));
  any_ = true;
}

void Lingering::purge() noexcept {
  if (!any_.load(std::memory_order_relaxed)) return;
  decltype(owners_) swept;  // Owners may take locks of their own, and so go outside the lock.
  std::unique_lock lock(mutex_);
  swept.swap(owners_);
  lock.unlock();
  swept.remove_if([](const auto& entry) { return is_over(entry.second); });
  lock.lock();
  owners_.splice(owners_.end(), swept);
  any_ = !owners_.empty();
}

}  // namespace repliq::detail
