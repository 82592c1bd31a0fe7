#include "memory/storage.hpp"

#include <utility>

namespace repliq::detail {
namespace {

class QueueLease final : public Storage {
 public:
  QueueLease(std::shared_ptr<Storage> storage, std::shared_ptr<Backend> backend, Queue queue)
      : storage_(std::move(storage)), backend_(std::move(backend)), queue_(queue) {}
  ~QueueLease() override { storage_->hold_until(record_or_never(*backend_, queue_)); }

  void hold_until(Event event) noexcept override { storage_->hold_until(std::move(event)); }

 private:
  std::shared_ptr<Storage> storage_;
  std::shared_ptr<Backend> backend_;
  Queue queue_;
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
  for (const Event& event : events_) block.hold_until(event);
}

std::shared_ptr<Storage> lease_to_queue(std::shared_ptr<Storage> storage,
                                        std::shared_ptr<Backend> backend, Queue queue) {
  if (queue.device.is_host()) return storage;
  return std::make_shared<QueueLease>(std::move(storage), std::move(backend), queue);
}

}  // namespace repliq::detail
