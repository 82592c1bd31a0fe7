#include "group/quarantine.hpp"

#include "core/abandon.hpp"
#include "core/forks.hpp"

namespace repliq::detail {

struct Quarantine::Held {
  bool is_free() const try {
    const bool is_locked = token && pools->arena()->returned(token.data());
    return memory.empty() || (!is_locked && std::ranges::all_of(last_work, done));
  } catch (const std::exception&) {
    return false;  // A GPU has faulted.
  }

  std::shared_ptr<Pools> pools;
  /// What the other ranks lock.
  Block token{};
  std::shared_ptr<const void> owner{};
  std::vector<std::shared_ptr<const void>> memory{};
  std::vector<Event> last_work{};
  HomeProcess home{};
};

Quarantine::Quarantine(Call& call, std::shared_ptr<Pools> pools, const SharedMemory& shared)
    : held_(std::make_shared<Held>(Held{std::move(pools)})) {
  std::size_t offset = 0;
  call.attempt([&] {
    if (!shared.own) return;
    held_->token = held_->pools->host_replicas().allocate(block_alignment);
    shared.own->expect_locks();
    offset = shared.own->offset_of(held_->token.data());
  });
  call.agree();
  const std::vector<Message> offsets = call.all_gather(MessageWriter().put(offset).take());
  call.attempt([&] {
    for (const auto& [rank, arena] : shared.others) {
      arena->expect_locks();
      locks_.push_back(arena->borrow_with_lock(MessageReader(offsets[rank]).get<std::size_t>(),
                                               block_alignment));
    }
  });
  call.agree();
}

Quarantine::~Quarantine() {
  if (held_->home.is_forked()) {
    abandon(std::move(held_));
  } else if (!held_->is_free()) {
    const Held* held = held_.get();
    release_when(std::move(held_), [held] { return held->is_free(); });
  }
}

void Quarantine::begin(std::vector<std::shared_ptr<const void>> memory,
                       std::shared_ptr<const void> owner) {
  locks_.clear();
  if (memory.empty()) return;
  if (!held_->owner) held_->owner = std::move(owner);
  std::ranges::move(memory, std::back_inserter(held_->memory));
  Backend& backend = held_->pools->backend();
  for (const Device device : backend.devices()) {
    for (int lane = 0; lane <= static_cast<int>(Lane::collective); ++lane)
      held_->last_work.push_back(backend.record(backend.queue(device, static_cast<Lane>(lane))));
  }
}

bool Quarantine::is_over() const { return held_->is_free(); }

}  // namespace repliq::detail
