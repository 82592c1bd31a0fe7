#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "store/pack.hpp"

namespace repliq::detail {

/// A map from names to revisions that shares whatever it has not changed with the one it came from,
/// so that making a version, and listing what is new in it, cost in proportion to the change.
///
/// It is a hash trie. Each node and entry bears the version that last changed it, and a catalog
/// edits in place only the nodes that bear its own.
class Catalog {
 public:
  Catalog() = default;
  /// A copy of `base` to edit, for a later `version`.
  Catalog(const Catalog& base, std::uint64_t version)
      : root_(base.root_), size_(base.size_), version_(version) {}

  std::uint64_t version() const noexcept { return version_; }
  std::size_t size() const noexcept { return size_; }
  /// Null if there is no such name.
  const RevisionRef* find(std::string_view name) const noexcept;
  /// The revisions that were set after `version`, in no particular order.
  std::vector<const Revision*> set_after(std::uint64_t version) const;
  std::vector<const Revision*> sorted() const;

  void set(RevisionRef revision);
  /// Says whether the name was there.
  bool erase(std::string_view name);

 private:
  struct Entry;
  struct Node;

  Node& own(std::shared_ptr<Node>& node) const;
  Node& own_leaf(std::size_t hash);

  std::shared_ptr<Node> root_;
  std::size_t size_ = 0;
  std::uint64_t version_ = 0;
};

}  // namespace repliq::detail
