#include "memory/batch_copy.hpp"

#include <algorithm>

#include "core/array_access.hpp"

namespace repliq::detail {

Bytes BatchCopy::on_host(Bytes replica) {
  if (replica.empty()) return replica;
  crosses_to_host_ = true;
  return pools_.pin(replica);
}

void BatchCopy::add(const Array& array, std::size_t first, Bytes packed) {
  if (packed.empty()) return;
  pieces_.push_back({const_cast<std::byte*>(bytes_of(array)), byte_layout(array), first,
                     packed.size(), reinterpret_cast<std::uintptr_t>(packed.data())});
  hold(ArrayAccess::storage(array));
}

void BatchCopy::add(std::byte* start, Bytes packed) {
  if (packed.empty()) return;
  pieces_.push_back({start, {}, 0, packed.size(), reinterpret_cast<std::uintptr_t>(packed.data())});
}

void BatchCopy::hold(const std::shared_ptr<Storage>& storage) {
  if (storage && (storages_.empty() || storages_.back() != storage)) storages_.push_back(storage);
}

bool BatchCopy::is_one_plain_copy() const {
  return pieces_.size() == 1 && pieces_[0].layout.axes.empty() && !crosses_to_host_;
}

void BatchCopy::prepare() {
  if (!table_ && !is_one_plain_copy()) table_.emplace(pools_, pieces_);
}

Event BatchCopy::launch(Queue queue) {
  if (pieces_.empty()) return nullptr;
  Backend& backend = pools_.backend();
  prepare();
  backend.refuse_capture(queue);
  if (direction_ == Direction::unpack) follow_homes(queue);
  for (const Event& event : events_) backend.order_after(queue, event);

  const auto hold_until = [&](const Event& end) {
    if (table_) table_->hold_until(end);
    for (const auto& storage : storages_) {
      if (storage->home() != queue) storage->hold_until(end);
    }
  };
  try {
    enqueue(queue);
    const Event end = backend.record(queue);
    hold_until(end);
    return end;
  } catch (...) {
    hold_until(record_or_never(backend, queue));
    throw;
  }
}

/// As follow_home for each array, with one event for each home.
void BatchCopy::follow_homes(Queue queue) {
  std::vector<Queue> homes{queue};
  for (const auto& storage : storages_) {
    const std::optional<Queue> home = storage->home();
    if (home && std::ranges::find(homes, *home) != homes.end()) continue;
    if (home) homes.push_back(*home);
    follow(storage->home_work(pools_.backend()));
  }
}

void BatchCopy::enqueue(Queue queue) {
  const bool packs = direction_ == Direction::pack;
  if (table_) {
    const std::span<const BucketTile> tiles = table_->tiles();
    return pools_.backend().copy_bucket(
        {packs, nullptr, tiles.data(), tiles.size(), nullptr, 0, DType::u8, 1, crosses_to_host_},
        queue);
  }
  const TileTable::Piece& piece = pieces_[0];
  std::byte* const array = piece.start + piece.first;
  auto* const packed = reinterpret_cast<std::byte*>(piece.offset);  // NOLINT(*-no-int-to-ptr)
  pools_.backend().copy(packs ? packed : array, queue.device, {packs ? array : packed, piece.bytes},
                        queue.device, queue);
}

}  // namespace repliq::detail
