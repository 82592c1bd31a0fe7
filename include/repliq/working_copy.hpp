#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include <repliq/array.hpp>
#include <repliq/context.hpp>
#include <repliq/export.hpp>
#include <repliq/snapshot.hpp>
#include <repliq/store.hpp>

namespace repliq {

namespace detail {
class PendingPull;
class WorkingState;
}  // namespace detail

struct PullOptions {
  /// If false, only the arrays that the store has changed since they were last pulled or committed
  /// are written. The others then keep whatever was written to them here.
  bool everything = true;
  /// Whether what a GPU lacks waits in host memory, and streams in from there. If false it becomes
  /// resident first, which takes that much of the GPU, and makes `apply` a copy within it.
  bool stage_on_host = true;
  /// Whether an array of F16, BF16, F32 or F64 may be pulled into another of those dtypes. It is
  /// converted as in a commit, on the working copy's device.
  bool cast = false;
};

/// The slow half of a pull, on its way in the background. Dropping it changes nothing.
class REPLIQ_API StagedPull {
 public:
  /// Whether apply would have only the local copy to do. Throws if a fetch has failed.
  bool done() const;
  /// Waits for that, and throws if apply would refuse the version. It writes nothing, so that the
  /// readers of several shards can agree before any of them applies.
  void wait();
  /// Waits likewise, and then writes the working copy, as WorkingCopy::pull does. Throws if it has
  /// been pulled or committed in the meantime.
  std::uint64_t apply(Stream stream = {});

 private:
  friend class WorkingCopy;
  explicit StagedPull(std::shared_ptr<detail::PendingPull> pending);

  std::shared_ptr<detail::PendingPull> pending_;
};

/// Writable arrays on one device, whose addresses never change. Copies are handles to the same
/// arrays, for one thread at a time. Only broadcast is collective, and the commit of shards.
///
/// On a GPU, a call reads and writes them in the order of its `stream`. Keep the working copy, or
/// an array of it, until other work on them is done or is queued on the default stream.
class REPLIQ_API WorkingCopy {
 public:
  /// Allocates the arrays, packed and zeroed. Their `bytes` need not be given.
  WorkingCopy(const Context& context, Device device, const std::vector<ArrayInfo>& arrays);
  /// Uses the caller's arrays, which may be strided, and lie on one device. Names for the very same
  /// array are tied, and count once. Other arrays may overlap, as views of one tensor do.
  WorkingCopy(const Context& context, const std::vector<NamedArray>& lent);
  /// The same for boxes of larger arrays. A pull then fetches only those.
  static WorkingCopy of_shards(const Context& context, const std::vector<Shard>& lent);
  /// A new one with the same names, ties, dtypes, shapes and device, as for gradients.
  WorkingCopy zeros_like() const;

  Device device() const noexcept;
  /// Every name, in the order given.
  const std::vector<NamedArray>& arrays() const noexcept;
  /// Throws if there is no such name. Of several shards, it gives the first.
  const Array& operator[](std::string_view name) const;
  bool is_sharded() const noexcept;

  /// False after a pull or a reduction has failed halfway, until the next pull or zero. Calls that
  /// would read an invalid working copy throw.
  bool valid() const noexcept;
  void zero(Stream stream = {});
  /// Makes the next pull write every array, as it must if they were changed since the last.
  void forget_origins() noexcept;

  /// Gives every array its bytes in the version, and returns that. Everything is fetched and
  /// checked before anything is written. The version must have every array but unsaved ones, in its
  /// dtype and shape, and may have others. One tied name will do. Names that are tied or overlap
  /// must agree on what they share. A lazy store's reader gets a FatalError once the job has
  /// failed, as no newer version can come; it can still pull a snapshot that is resident.
  std::uint64_t pull(const Store& store, Stream stream = {}, const PullOptions& options = {});
  std::uint64_t pull(const Snapshot& snapshot, Stream stream = {}, const PullOptions& options = {});
  /// Starts the same, and leaves the arrays free for use until apply.
  StagedPull stage(const Snapshot& snapshot, const PullOptions& options = {});
  /// A transaction that sets every array, or if it is sharded, Store::commit_shards. Returns the
  /// new version.
  /// A store keeps the values of a working copy in host memory, until they are read on a GPU.
  std::uint64_t commit(Store& store, Stream stream = {}, const CommitOptions& options = {}) const;
  /// Collective. Commits the arrays of `root` as Store::broadcast does, and pulls that version on
  /// every other rank. Where the working copies are alike, NCCL writes them directly, and a
  /// FatalError halfway leaves them invalid.
  SyncReport broadcast(Store& store, int root = 0, Stream stream = {});

 private:
  friend class Store;
  friend struct detail::Access;
  friend class detail::WorkingState;
  WorkingCopy(std::shared_ptr<detail::ContextState> context,
              std::shared_ptr<detail::WorkingState> state);

  std::shared_ptr<detail::ContextState> context_;
  std::shared_ptr<detail::WorkingState> state_;
};

}  // namespace repliq
