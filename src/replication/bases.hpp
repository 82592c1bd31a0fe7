#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "codec/chunk.hpp"
#include "core/function_ref.hpp"
#include "memory/reclaimers.hpp"
#include "model/local_state.hpp"

namespace repliq::detail {

/// Where a chunk on `device` finds the values of `pack`, which may be null, as its base.
Base as_base(const std::shared_ptr<Pack>& pack, Device device);

/// For each array, the older values that its steps can start from. In a lazy store those are the
/// last that this rank received, and a few that other ranks say they have of its own. In an
/// immediate store it is the one last pushed, once the writer has replaced it. Thread-safe.
///
/// They are a cache, and hold no GPU memory of their own. Followers have numbers below zero here.
class Bases final : public Reclaimable {
 public:
  Bases(LocalState& local, int rank) : local_(local), rank_(rank) {}

  /// `rank` has received `pack`, and so has no more use for what it had before.
  void note(int rank, const std::shared_ptr<Pack>& pack);
  /// What this rank has itself of the array that `pack` is a value of, if that has its size.
  std::shared_ptr<Pack> own_for(const Pack& pack) const;
  /// The pack with that id, if this rank has its bytes and it has the size of `pack`.
  std::shared_ptr<Pack> find_for(const Pack& pack, std::uint64_t id) const;

  /// A lazy store's newest version has gained a name for `pack`. Only such lineages have bases.
  void note_added(const Pack& pack);
  /// It has lost one. Call this after note_added. `held_elsewhere` counts the older values of that
  /// array which idle readers hold, `pack` among them. The bases make room for those.
  void note_dropped(Pack& pack, FunctionRef<std::size_t()> held_elsewhere);
  /// An immediate store's writer has replaced `pack`, which every rank has.
  void keep(Pack& pack);
  void forget_store(std::uint64_t store);
  void forget_reader(std::uint64_t store, int reader);

  /// Moves a lazy store's values that nothing else needs from GPUs to host memory.
  void leave_gpus();
  void purge() override;

 private:
  struct Held {
    std::shared_ptr<Pack> pack;
    std::vector<int> ranks;
  };
  struct Kept {
    int names = 0;
    int writer = 0;
    /// The oldest first.
    std::vector<Held> held{};
    /// The lineages of the array's slices that this rank keeps, with their sizes, the oldest first.
    std::vector<std::pair<Lineage, std::size_t>> slices{};
  };

  static constexpr std::size_t most_per_array = 4;

  // The caller of these five holds the mutex.
  void note_slice(const std::shared_ptr<Pack>& slice);
  static void drop_readers(Kept& kept, FunctionRef<bool(int)> is_meant);
  static void drop_least_needed(Kept& kept, FunctionRef<bool(const Held&)> may_go);
  static void move_rank(Kept& kept, int rank, const std::shared_ptr<Pack>& pack);
  const Held* held_as(Lineage lineage, std::uint64_t id) const;

  LocalState& local_;
  int rank_;
  mutable std::mutex mutex_;
  std::map<Lineage, Kept> kept_;
  /// By id, the packs that have left a lazy store's newest version, and may still lie on a GPU.
  std::map<std::uint64_t, std::pair<Lineage, std::weak_ptr<Pack>>> retired_;
};

}  // namespace repliq::detail
