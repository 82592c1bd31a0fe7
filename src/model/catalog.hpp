#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include <repliq/snapshot.hpp>

#include "model/pack.hpp"
#include "model/slot_index.hpp"

namespace repliq::detail {

/// A map from names to revisions that shares whatever it has not changed with the one it came from,
/// so that making a version, and listing what is new in it, cost in proportion to the change.
///
/// A name keeps the slot that it got when it was first set, and the slots are the leaves of a radix
/// tree. A model that is updated in the same order each time therefore walks memory in order. Each
/// node bears the version that last changed it, and a catalog edits in place only those that bear
/// its own. Catalogs with a common ancestor are edited one at a time.
class Catalog {
 public:
  Catalog() = default;
  /// A copy of `base` to edit, for a later `version`.
  Catalog(const Catalog& base, std::uint64_t version) : Catalog(base) {
    version_ = version;
    next_slot_ = 0;
  }

  std::uint64_t version() const noexcept { return version_; }
  std::size_t size() const noexcept { return size_; }
  /// How many of them have the unsaved prefix.
  std::size_t unsaved() const noexcept { return unsaved_; }
  /// Null if there is no such name.
  const Revision* find(std::string_view name) const noexcept;
  /// The same, and where its keeper is.
  std::pair<const Revision*, const Keeper*> find_with_keeper(std::string_view name) const noexcept;
  /// The revisions of an earlier catalog that this one has replaced or erased.
  std::vector<const Revision*> dropped_from(const Catalog& earlier) const;
  /// The revisions that were set after `version`, in the order of their slots.
  std::vector<const Revision*> set_after(std::uint64_t version) const;
  std::vector<const Revision*> sorted() const;

  void set(const Revision& revision, const Keeper& keeper);
  /// Says whether the name was there.
  bool erase(std::string_view name);

 private:
  using Slot = SlotIndex::Slot;
  struct Node;
  struct Branch;
  struct Leaf;

  const Leaf* leaf_of(Slot slot) const noexcept;
  static void find_differences(const Node* earlier, const Node* later, unsigned shift,
                               std::vector<const Revision*>& found);
  const Revision* revision_in(Slot slot) const noexcept;
  const Revision* locate(std::string_view name, Slot& slot) const noexcept;
  Slot new_slot(std::string_view name);
  void move_to_new_index();
  Leaf& editable_leaf(Slot slot);
  template <class Visit>
  static void visit_after(std::uint64_t version, const Node* node, unsigned shift, Visit visit);

  std::shared_ptr<SlotIndex> index_;
  std::shared_ptr<Node> root_;
  /// How far to shift a slot to find its branch of the root. Zero if the root is a leaf.
  unsigned root_shift_ = 0;
  /// The slot after the one that was set last.
  Slot next_slot_ = 0;
  std::size_t size_ = 0;
  std::size_t unsaved_ = 0;
  std::uint64_t version_ = 0;
};

}  // namespace repliq::detail
