#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "memory/reclaimers.hpp"
#include "store/pack.hpp"

namespace repliq::detail {

/// For each array of a lazy store, the values that its next delta can start from: the last that
/// this rank received, and a few that other ranks say they have of its own. Thread-safe.
class Bases final : public Reclaimable {
 public:
  explicit Bases(int rank) : rank_(rank) {}

  /// `rank` has received `pack`, and so has no more use for what it had before.
  void note(int rank, const std::shared_ptr<Pack>& pack) {
    const std::lock_guard lock(mutex_);
    Kept& kept = kept_[pack->lineage];
    if (rank == rank_) {
      kept.own = pack;
      return;
    }
    for (Held& held : kept.others) std::erase(held.ranks, rank);
    std::erase_if(kept.others, [](const Held& held) { return held.ranks.empty(); });
    auto held = std::ranges::find(kept.others, pack, &Held::pack);
    if (held == kept.others.end()) held = kept.others.insert(held, {pack, {}});
    held->ranks.push_back(rank);
    if (kept.others.size() > most_for_others) kept.others.erase(kept.others.begin());
  }
  std::shared_ptr<Pack> own(Lineage lineage) const {
    const std::lock_guard lock(mutex_);
    const auto found = kept_.find(lineage);
    return found != kept_.end() ? found->second.own : nullptr;
  }

  /// `old` has been replaced by a value from `writer`, or erased.
  void note_change(Pack& old, std::optional<int> writer) {
    const std::lock_guard lock(mutex_);
    // A former writer starts from what it wrote.
    if (old.owner() == rank_ && writer.value_or(rank_) != rank_)
      kept_[old.lineage].own = old.shared_from_this();
    const auto found = kept_.find(old.lineage);
    if (found == kept_.end()) return;
    if (writer != rank_) found->second.others.clear();
    if (!writer) kept_.erase(found);
  }
  void forget_store(std::uint64_t store) {
    const std::lock_guard lock(mutex_);
    kept_.erase(kept_.lower_bound({store, 0}), kept_.lower_bound({store + 1, 0}));
  }
  void purge() override {
    const std::lock_guard lock(mutex_);
    kept_.clear();
  }

 private:
  struct Held {
    std::shared_ptr<Pack> pack;
    std::vector<int> ranks;
  };
  struct Kept {
    std::shared_ptr<Pack> own;
    std::vector<Held> others;
  };

  static constexpr std::size_t most_for_others = 4;

  int rank_;
  mutable std::mutex mutex_;
  std::map<Lineage, Kept> kept_;
};

}  // namespace repliq::detail
