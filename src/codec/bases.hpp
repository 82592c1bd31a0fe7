#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "memory/reclaimers.hpp"
#include "model/pack.hpp"

namespace repliq::detail {

/// For each array of a lazy store, the values that its next delta can start from: the last that
/// this rank received, and a few that other ranks say they have of its own. Thread-safe.
class Bases final : public Reclaimable {
 public:
  explicit Bases(int rank) : rank_(rank) {}

  /// `rank` has received `pack`, and so has no more use for what it had before.
  void note(int rank, const std::shared_ptr<Pack>& pack) {
    const std::lock_guard lock(mutex_);
    const auto found = kept_.find(pack->lineage());
    if (found == kept_.end()) return;
    Kept& kept = found->second;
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

  /// The newest version has gained a name for `pack`. Only such lineages have bases.
  void note_added(const Pack& pack) {
    const std::lock_guard lock(mutex_);
    Kept& kept = kept_[pack.lineage()];
    ++kept.names;
    kept.writer = pack.owner;
  }
  /// It has lost one. Call this after note_added.
  void note_dropped(Pack& pack) {
    const std::lock_guard lock(mutex_);
    const auto found = kept_.find(pack.lineage());
    if (found == kept_.end()) return;
    Kept& kept = found->second;
    if (--kept.names == 0) {
      kept_.erase(found);
    } else if (kept.writer != rank_) {
      kept.others.clear();
      // A former writer starts from what it wrote.
      if (pack.owner == rank_) kept.own = pack.shared_from_this();
    }
  }
  void forget_store(std::uint64_t store) {
    const std::lock_guard lock(mutex_);
    kept_.erase(kept_.lower_bound({store, 0}), kept_.lower_bound({store + 1, 0}));
  }
  void purge() override {
    const std::lock_guard lock(mutex_);
    for (auto& [lineage, kept] : kept_) kept = {kept.names, kept.writer};
  }

 private:
  struct Held {
    std::shared_ptr<Pack> pack;
    std::vector<int> ranks;
  };
  struct Kept {
    int names = 0;
    int writer = 0;
    std::shared_ptr<Pack> own{};
    std::vector<Held> others{};
  };

  static constexpr std::size_t most_for_others = 4;

  int rank_;
  mutable std::mutex mutex_;
  std::map<Lineage, Kept> kept_;
};

}  // namespace repliq::detail
