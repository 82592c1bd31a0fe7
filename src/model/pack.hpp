#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <repliq/array.hpp>

#include "core/array_access.hpp"
#include "core/boxes.hpp"
#include "core/function_ref.hpp"
#include "core/spin_lock.hpp"
#include "memory/pools.hpp"
#include "memory/storage.hpp"
#include "model/origin.hpp"

namespace repliq::detail {

class Pack;
class PendingDigests;

/// One value of one array. It never changes, and every version that has it shares it.
struct Revision {
  std::string_view name;
  std::span<const std::int64_t> shape;
  DType dtype;
  std::size_t offset;
  std::size_t bytes;
  Pack* pack;
};

using Revisions = std::vector<const Revision*>;

/// Names one value in a context's stores: the pack that it was written to, and its place there.
using ValueId = std::pair<std::uint64_t, std::size_t>;

/// The same for the successive packs of one array: its store, and a hash of its name.
using Lineage = std::pair<std::uint64_t, std::uint64_t>;

/// The bytes of one element, or 1 for a dtype of fewer bits.
inline std::size_t element_bytes(DType dtype) { return std::max<std::size_t>(bits(dtype) / 8, 1); }

/// Keeps a revision's record alive, and its pack.
using Keeper = std::shared_ptr<Pack>;

/// One box of an array that was committed in shards.
struct Part {
  Box box;
  /// They are named by name_of_part.
  const Revision* values;
  Keeper keeper;
};

/// Such as "w[0:4, 0:8]". Different arrays and boxes have different names.
inline std::string name_of_part(std::string_view array, const Box& box) {
  return std::string(array) + to_string(box);
}

/// The unit that is allocated, sent and freed: one large array, or several small ones. It has a
/// replica for each of the rank's GPUs, and last one in host memory, which all host devices read.
///
/// In an immediate store a push fills the host's replica, if the pack lives `on_host`, and
/// otherwise those of the devices. Any other replica is filled when it is needed.
///
/// Two kinds are special. The pack of an array that was committed in shards only lists its `parts`,
/// and is never filled. A *slice* is a box of a large array's pack, for a reader that needs no
/// more.
///
/// One thread builds it. Once it is in a version, a replica that is filled never changes.
class Pack final : public Storage, public std::enable_shared_from_this<Pack> {
 public:
  struct Replica {
    Block block;
    /// Instead of a block, for one in another rank's arena.
    std::shared_ptr<std::byte> loan;
    /// Set while writes may be queued that `ready` does not cover yet.
    std::optional<Queue> writer;
    /// Whether it has the bytes, or will have at `ready`.
    std::atomic<bool> filled = false;
    Event ready;
    std::atomic<bool> used_on_default_stream = false;

    std::byte* data() const noexcept { return loan ? loan.get() : block.data(); }
    void finish_writing(Event event) noexcept {
      ready = std::move(event);
      writer.reset();
      filled.store(true, std::memory_order_release);
    }
  };

  /// Where some of its bytes are still to come from.
  struct Source {
    std::size_t offset;
    std::size_t bytes;
    const Origin* origin;
    std::uint64_t position;
  };

  /// The bytes of one value, and their digest at the commit.
  struct Value {
    std::size_t offset;
    std::size_t bytes;
    std::optional<std::uint64_t> digest{};
    /// If a queue is taking the digest: the list that it will be in, and its position there.
    std::shared_ptr<PendingDigests> queued{};
    std::size_t position = 0;

    /// Waits for the queue.
    std::optional<std::uint64_t> final_digest() const;
  };

  /// What a slice was cut from. Its id is that of the whole plus `key`, in every process.
  struct Slicing {
    Box box;
    Cut cut;
    std::uint64_t key;
    std::size_t whole_bytes;
    const Revision* values;
  };

  /// In place of a device, for a pack that lives in host memory.
  static constexpr int host_home = -1;

  Pack(std::shared_ptr<Pools> pools, std::uint64_t id, int home);
  ~Pack() override;

  /// Unique among all processes, and rising with each pack that one makes.
  const std::uint64_t id;
  /// The rank that answers for it, which wrote it unless the group has been made anew since.
  int owner = 0;
  /// Whether it lives in host memory, once for each node, and gets to a GPU only when read there.
  const bool on_host;
  /// The replica of the owner's that has it. For a pack on the host, this rank's host replica.
  int home;
  /// The key of its store in this process. 0 in a stand-in.
  std::uint64_t store = 0;
  std::size_t bytes = 0;
  /// The size of its blocks.
  std::size_t footprint = 0;
  /// Whether a push has taken it to every rank.
  bool replicated = false;
  /// Whether its bytes, and its digests, went with ranks that are lost.
  bool is_lost = false;
  bool has_lost_digests = false;
  std::vector<Replica> replicas;
  /// In the order of their offsets.
  std::vector<Source> sources;
  /// That of its first array, for messages.
  std::string_view array_name;
  /// By offset, for the values that were moved here from older packs.
  std::map<std::size_t, ValueId> moved_values;

  /// How its bytes are read when they are coded.
  ElementType type;

  /// Those that are not empty, in the order of their offsets, in a lazy store. A rank that did not
  /// write the pack has them only once it has been told, and must not look before.
  std::vector<Value> values;
  std::atomic<bool> knows_values = true;

  /// They do not overlap, and cover the array.
  std::vector<Part> parts;
  /// Null unless it is a slice. Its one value then has the digest that it arrived with.
  std::unique_ptr<const Slicing> slicing;

  std::uint64_t slice_key() const noexcept { return slicing ? slicing->key : 0; }
  Lineage lineage() const {
    return {store, std::hash<std::string_view>()(array_name) + slice_key()};
  }
  /// None unless the value is a lazy store's, and this rank knows it. Its copies are made from each
  /// other, at any time, so a vote cannot say which are right.
  std::optional<std::uint64_t> digest_at_commit(const Revision& revision) const;
  /// Small and large packs are never neighbours, or a small one would keep a large hole from reuse.
  bool is_small() const noexcept { return footprint <= small_block_bytes; }
  std::size_t host_replica() const noexcept { return replicas.size() - 1; }
  /// How many replicas its devices read, which come first.
  std::size_t device_replicas() const noexcept { return std::max<std::size_t>(host_replica(), 1); }
  /// A replica that a push fills on every rank.
  std::size_t pushed_replica() const noexcept { return on_host ? host_replica() : 0; }
  Device device_of(std::size_t replica) const {
    return replica == host_replica() ? Device{} : pools_->backend().devices()[replica];
  }
  std::size_t replica_on(const Device& device) const noexcept {
    return device.is_host() ? host_replica() : device.index();
  }
  Bytes bytes_in(std::size_t replica, const Revision& revision) const noexcept {
    return {replicas[replica].data() + revision.offset, revision.bytes};
  }

  /// Describes some of this pack's bytes. The record lives, and dies, with the pack.
  const Revision& add_revision(std::string_view name, std::span<const std::int64_t> shape,
                               DType dtype, std::size_t offset, std::size_t bytes);
  /// The same under a record of its own, for a pack that may be in use.
  std::pair<const Revision&, Keeper> alias(const Revision& revision);

  /// An empty twin that no other thread knows, to receive the bytes in its place.
  std::shared_ptr<Pack> stand_in(int home_device) const;

  // Any thread may call these five.

  /// The slice for a box of `array`, which is all of this pack. It may be new, and lives as long.
  std::shared_ptr<Pack> slice(const Revision& array, const Box& box);
  std::vector<std::shared_ptr<Pack>> filled_slices() const;
  /// That one if it is filled, or else one on the same GPU, or on another, or the host's.
  std::optional<std::size_t> filled_replica(std::size_t preferred = 0) const noexcept;
  /// Takes the memory of `whole` for that replica, unless it is filled already.
  void offer(std::size_t replica, Replica& whole) noexcept;
  /// Queues a copy from a filled replica, which there must be, unless that one is filled.
  void copy_to(std::size_t replica);

  /// Queues peer copies to the GPUs that lack it, each from the one before, so that no GPU sends
  /// the pack twice. It leaves a pack on the host there.
  void fill_remaining_replicas();
  /// For a pack that its host replica has, and that nothing else is using.
  void free_gpu_replicas() noexcept;
  void hold_until(Event event) noexcept override { holds_.add(std::move(event)); }

 private:
  void copy_between(std::size_t from, Replica& target, std::size_t to);

  std::shared_ptr<Pools> pools_;
  std::pmr::monotonic_buffer_resource records_{128, std::pmr::new_delete_resource()};
  Holds holds_;
  std::uint64_t forks_before_ = 0;
  SpinLock offers_;
  mutable std::mutex slices_mutex_;
  std::map<std::uint64_t, std::shared_ptr<Pack>> slices_;
};

inline bool is_sharded(const Revision& array) { return !array.pack->parts.empty(); }

/// Calls `visit` with the revisions that have an array's bytes: those of its parts, or itself.
template <class Visit>
void for_each_stored(const Revision& array, Visit visit) {
  if (!is_sharded(array)) visit(array);
  for (const Part& part : array.pack->parts) visit(*part.values);
}
/// The same for several arrays, as a list.
Revisions stored_values(Revisions arrays);

inline ValueId id_of(const Revision& revision) {
  const auto moved = revision.pack->moved_values.find(revision.offset);
  return moved != revision.pack->moved_values.end() ? moved->second
                                                    : ValueId(revision.pack->id, revision.offset);
}

using Packs = std::vector<std::shared_ptr<Pack>>;

/// The order in which packs lie in memory, if they were made together.
void sort_as_allocated(Packs& packs);

/// Gives `packs` their blocks for one replica, one after another in memory.
void allocate_together(Pools& pools, std::span<const std::shared_ptr<Pack>> packs,
                       std::size_t replica);
/// The same for each replica that a push fills, unless they have it.
void allocate_pushed_replicas(Pools& pools, std::span<const std::shared_ptr<Pack>> packs);

/// For read_revision.
std::shared_ptr<Storage> make_ready_on_gpu(Pools& pools, Keeper pack, const Device& device,
                                           const Stream* stream);

/// A read-only array over a revision's filled replica on `device`. Without a stream it waits for
/// the bytes on a GPU. A rank with GPUs must itself wait for those of its host replica.
[[gnu::flatten]] inline Array read_revision(Pools& pools, const Revision& revision, Keeper&& keeper,
                                            const Device& device, const Stream* stream) {
  const Pack::Replica& replica = revision.pack->replicas[revision.pack->replica_on(device)];
  return ArrayAccess::make(device.is_host()
                               ? std::move(keeper)
                               : make_ready_on_gpu(pools, std::move(keeper), device, stream),
                           {replica.data() + revision.offset, revision.bytes}, revision.dtype,
                           revision.shape, device, false);
}

}  // namespace repliq::detail
