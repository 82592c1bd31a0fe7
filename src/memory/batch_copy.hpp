#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include <repliq/array.hpp>

#include "memory/storage.hpp"
#include "memory/tile_table.hpp"

namespace repliq::detail {

/// Copies between any number of arrays on one GPU, of any strides, and packed bytes. That takes one
/// launch and one event. The kernel reads and writes host replicas where they lie, so it needs no
/// memory on the GPU.
class BatchCopy {
 public:
  enum class Direction { pack, unpack };

  BatchCopy(Pools& pools, Direction direction) : pools_(pools), direction_(direction) {}

  /// Pins some bytes of a host replica, and returns them as `add` takes them.
  Bytes on_host(Bytes replica);
  /// `packed` is for the array's values from byte `first` on.
  void add(const Array& array, std::size_t first, Bytes packed);
  /// The same for bytes that are contiguous on both sides.
  void add(std::byte* start, Bytes packed);
  /// Makes the copy wait for `event`.
  void follow(const Event& event) { events_.insert(event); }
  /// Keeps that memory from reuse until the copy is done, as `add` does an array's.
  void hold(const std::shared_ptr<Storage>& storage);

  /// Takes the memory that the launch needs, so that a lack of it shows before anything is written.
  void prepare();
  /// Queues the copy, once. Returns its end, which is null if there was nothing to copy.
  Event launch(Queue queue);

 private:
  /// The driver's own copy is the quickest to launch, but cannot span separately pinned pages.
  bool is_one_plain_copy() const;
  void follow_homes(Queue queue);
  void enqueue(Queue queue);

  Pools& pools_;
  Direction direction_;
  bool crosses_to_host_ = false;
  std::vector<TileTable::Piece> pieces_;
  std::optional<TileTable> table_;
  std::set<Event> events_;
  std::vector<std::shared_ptr<Storage>> storages_;
};

}  // namespace repliq::detail
