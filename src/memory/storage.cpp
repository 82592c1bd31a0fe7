#include "memory/storage.hpp"

#include <utility>

#include "core/array_access.hpp"

namespace repliq::detail {
namespace {

class QueueLease final : public Storage {
 public:
  QueueLease(std::shared_ptr<Storage> storage, std::shared_ptr<Backend> backend, Queue queue)
      : storage_(std::move(storage)), backend_(std::move(backend)), queue_(queue) {}
  ~QueueLease() override { storage_->hold_until(record_or_never(*backend_, queue_.get())); }

  void hold_until(Event event) noexcept override { storage_->hold_until(std::move(event)); }

 private:
  std::shared_ptr<Storage> storage_;
  std::shared_ptr<Backend> backend_;
  ThreadQueue queue_;
};

}  // namespace

void Holds::add(Event event) noexcept {
  if (!event) return;
  const std::lock_guard lock(mutex_);
  try {
    if (events_.size() >= next_sweep_) {
      std::erase_if(events_, [](const Event& held) { return done(held); });
      next_sweep_ = 2 * events_.size() + 8;
    }
    events_.push_back(std::move(event));
  } catch (const std::exception&) {
    // Only a full list can fail to sweep or grow, so there is a slot to overwrite.
    if (!events_.empty()) events_.back() = never();
  }
}

void Holds::apply_to(Block& block) const noexcept {
  const std::lock_guard lock(mutex_);
  for (const Event& event : events_) block.hold_until(event);
}

std::vector<Event> Holds::take() noexcept {
  const std::lock_guard lock(mutex_);
  return std::exchange(events_, {});
}

BlockStorage::BlockStorage(Block block, std::shared_ptr<Backend> backend, Queue queue, bool pinned)
    : block_(std::move(block)), backend_(std::move(backend)), queue_(queue), pinned_(pinned) {}

bool BlockStorage::release() noexcept {
  if (!mark_expired()) return false;
  if (pinned_ && home()) block_.hold_until(record_or_never(*backend_, queue_.get()));
  holds_.apply_to(block_);
  block_ = {};
  return true;
}

std::optional<Queue> BlockStorage::home() const noexcept {
  const Queue queue = queue_.get();
  return queue.device.is_host() ? std::nullopt : std::optional(queue);
}

std::shared_ptr<Storage> lease_to_queue(std::shared_ptr<Storage> storage,
                                        std::shared_ptr<Backend> backend, Queue queue) {
  if (queue.device.is_host()) return storage;
  return std::make_shared<QueueLease>(std::move(storage), std::move(backend), queue);
}

Event Storage::home_work(Backend& backend) const {
  const std::optional<Queue> queue = home();
  return queue ? backend.record(*queue) : left_home();
}

Event home_work(Backend& backend, const Array& array) {
  const auto& storage = ArrayAccess::storage(array);
  return storage ? storage->home_work(backend) : nullptr;
}

void follow_home(Backend& backend, const Array& array, Queue queue) {
  const auto& storage = ArrayAccess::storage(array);
  if (storage && storage->home() != queue) backend.order_after(queue, home_work(backend, array));
}

void note_use(Backend& backend, const Array& array, Queue queue) noexcept {
  const auto& storage = ArrayAccess::storage(array);
  if (storage && !queue.device.is_host() && storage->home() != queue) {
    storage->hold_until(record_or_never(backend, queue));
  }
}

}  // namespace repliq::detail
