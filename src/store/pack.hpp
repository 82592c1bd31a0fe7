#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <repliq/array.hpp>

#include "memory/pools.hpp"
#include "memory/storage.hpp"
#include "store/origin.hpp"

namespace repliq::detail {

class Pack;

/// One value of one array. It never changes, and every version that has it shares it.
struct Revision {
  std::string_view name;
  std::span<const std::int64_t> shape;
  DType dtype;
  std::size_t offset;
  std::size_t bytes;
  Pack* pack;
};

/// Keeps a revision's record alive, and its pack.
using Keeper = std::shared_ptr<Pack>;

/// The unit that is allocated, sent and freed: one large array, or several small ones. It has a
/// replica on each of the rank's GPUs, or one that all its host devices read.
///
/// One thread builds it. Once it is in a version, only holds are added.
class Pack final : public Storage, public std::enable_shared_from_this<Pack> {
 public:
  struct Replica {
    Block block;
    /// Instead of a block, for one in another rank's arena.
    std::shared_ptr<std::byte> loan;
    /// Set while writes may be queued that `ready` does not cover yet.
    std::optional<Queue> writer;
    /// Whether it has the bytes, or will have at `ready`.
    bool filled = false;
    Event ready;
    std::atomic<bool> used_on_default_stream = false;

    std::byte* data() const noexcept { return loan ? loan.get() : block.data(); }
    void finish_writing(Event event) noexcept {
      ready = std::move(event);
      writer.reset();
      filled = true;
    }
  };

  /// Where some of its bytes are still to come from.
  struct Source {
    std::size_t offset;
    std::size_t bytes;
    const Origin* origin;
    std::uint64_t position;
  };

  Pack(std::shared_ptr<Pools> pools, std::uint64_t id, int home);
  ~Pack() override;

  /// Unique in the job, and rising with each pack that a rank makes.
  const std::uint64_t id;
  /// The device that it was written on, in the numbering of the rank that wrote it.
  const int home;
  std::size_t bytes = 0;
  /// The size of its blocks.
  std::size_t footprint = 0;
  /// Whether every rank has it.
  bool replicated = false;
  std::vector<Replica> replicas;
  /// In the order of their offsets.
  std::vector<Source> sources;

  Device device_of(std::size_t replica) const { return pools_->backend().devices()[replica]; }

  /// Describes some of this pack's bytes. The record lives, and dies, with the pack.
  const Revision& add_revision(std::string_view name, std::span<const std::int64_t> shape,
                               DType dtype, std::size_t offset, std::size_t bytes);
  /// The same under a record of its own, for a pack that may be in use.
  std::pair<const Revision&, Keeper> alias(const Revision& revision);

  /// Queues peer copies to the replicas that are not filled, each from the one before, so that no
  /// GPU sends the pack twice.
  void fill_remaining_replicas();
  void hold_until(Event event) noexcept override { holds_.add(std::move(event)); }

 private:
  void copy_between(std::size_t from, std::size_t to);

  std::shared_ptr<Pools> pools_;
  std::pmr::monotonic_buffer_resource records_{128, std::pmr::new_delete_resource()};
  Holds holds_;
};

using Packs = std::vector<std::shared_ptr<Pack>>;

/// Gives `packs` their blocks for one replica, one after another in memory.
void allocate_together(Pools& pools, std::span<const std::shared_ptr<Pack>> packs,
                       std::size_t replica);

/// A read-only array over a revision's replica on `device`. Without a stream it waits for the
/// bytes.
Array read_revision(Pools& pools, const Revision& revision, const Device& device,
                    const Stream* stream);

}  // namespace repliq::detail
