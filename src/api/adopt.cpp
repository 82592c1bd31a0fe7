#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include <repliq/interop.hpp>

#include "core/array_access.hpp"
#include "memory/storage.hpp"

namespace repliq::detail {
namespace {

using Ownership = std::shared_ptr<const void>;

bool is_over(const std::vector<Event>& work) noexcept try {
  return std::ranges::all_of(work, detail::done);
} catch (const std::exception&) {
  return true;  // A GPU that has faulted runs nothing more.
}

/// The owners of memory that GPU work of ours still uses, though every array over it has gone.
class Lingering {
 public:
  void add(Ownership owner, std::vector<Event> work) {
    if (is_over(work)) return;
    const std::lock_guard lock(mutex_);
    owners_.emplace_back(std::move(owner), std::move(work));
    any_ = true;
  }
  void sweep() {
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

 private:
  std::mutex mutex_;
  std::atomic<bool> any_ = false;
  std::list<std::pair<Ownership, std::vector<Event>>> owners_;
};

Lingering& lingering() {
  static auto* const list = new Lingering;  // No owner may go after its library has.
  return *list;
}

class ForeignStorage final : public Storage {
 public:
  explicit ForeignStorage(Ownership owner) : owner_(std::move(owner)) {}
  ~ForeignStorage() override { lingering().add(std::move(owner_), holds_.take()); }
  void hold_until(Event event) noexcept override { holds_.add(std::move(event)); }

 private:
  Ownership owner_;
  Holds holds_;
};

}  // namespace
}  // namespace repliq::detail

namespace repliq {

Array adopt(Array borrowed, std::shared_ptr<const void> owner) {
  detail::ArrayAccess::set_storage(borrowed,
                                   std::make_shared<detail::ForeignStorage>(std::move(owner)));
  return borrowed;
}

void release_adopted() noexcept { detail::lingering().sweep(); }

}  // namespace repliq
