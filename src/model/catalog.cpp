#include "model/catalog.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace repliq::detail {
namespace {

constexpr unsigned bits_per_level = 6;
constexpr std::size_t fan_out = std::size_t{1} << bits_per_level;

/// The node, copied first unless `version` made it.
template <class Kind, class Node>
Kind& own(std::shared_ptr<Node>& node, std::uint64_t version) {
  if (!node || node->version != version) {
    node = node ? std::make_shared<Kind>(static_cast<Kind&>(*node)) : std::make_shared<Kind>();
    node->version = version;
  }
  return static_cast<Kind&>(*node);
}

}  // namespace

struct Catalog::Node {
  std::uint64_t version = 0;
};

struct Catalog::Branch : Node {
  std::array<std::shared_ptr<Node>, fan_out> children;
};

/// Neighbours mostly share a pack, and counting them here saves an atomic operation for each.
struct Catalog::Leaf : Node {
  struct Entry {
    const Revision* revision = nullptr;  // Null in a vacant slot.
    std::uint64_t version : 56 = 0;
    std::uint64_t share : 8 = 0;
  };
  struct Share {
    Keeper keeper;
    std::size_t entries = 0;
  };

  void fill(std::size_t position, const Revision& revision, std::uint64_t set_in,
            const Keeper& keeper) {
    const std::size_t share = share_for(keeper);
    ++shares[share].entries;
    vacate(position);
    entries[position] = {&revision, set_in, share};
  }
  void vacate(std::size_t position) noexcept {
    Entry& entry = entries[position];
    if (std::exchange(entry.revision, nullptr) == nullptr) return;
    if (--shares[entry.share].entries == 0) shares[entry.share].keeper.reset();
  }
  std::size_t share_for(const Keeper& keeper) {
    std::size_t unused = shares.size();
    for (std::size_t i = shares.size(); i-- > 0;) {
      if (!shares[i].keeper.owner_before(keeper) && !keeper.owner_before(shares[i].keeper))
        return i;
      if (shares[i].entries == 0) unused = i;
    }
    if (unused == shares.size()) shares.emplace_back();
    shares[unused].keeper = keeper;
    return unused;
  }

  std::array<Entry, fan_out> entries;
  std::vector<Share> shares;
};

template <class Visit>
void Catalog::visit_after(std::uint64_t version, const Node* node, unsigned shift, Visit visit) {
  if (node == nullptr || node->version <= version) return;
  if (shift > 0) {
    for (const auto& child : static_cast<const Branch*>(node)->children) {
      visit_after(version, child.get(), shift - bits_per_level, visit);
    }
    return;
  }
  const auto& leaf = *static_cast<const Leaf*>(node);
  for (const Leaf::Entry& entry : leaf.entries) {
    if (entry.revision != nullptr && entry.version > version) visit(leaf, entry);
  }
}

const Revision* Catalog::find(std::string_view name) const noexcept {
  return find_with_keeper(name).first;
}

std::pair<const Revision*, const Keeper*> Catalog::find_with_keeper(
    std::string_view name) const noexcept {
  // A reader mostly asks for the name after its last, or for the same again.
  thread_local Slot last_read = 0;
  Slot& hint = last_read;
  Slot slot = hint;
  const Leaf* leaf = nullptr;
  const auto has_name = [&](Slot candidate) {
    leaf = leaf_of(slot = candidate);
    const Revision* revision = leaf != nullptr ? leaf->entries[slot % fan_out].revision : nullptr;
    return revision != nullptr && revision->name.size() == name.size() &&
           std::equal(name.begin(), name.end(), revision->name.begin());
  };
  if (!has_name(slot) && !has_name(slot + 1) && !(index_ && index_->find(name, has_name)))
    return {};
  hint = slot;
  const Leaf::Entry& entry = leaf->entries[slot % fan_out];
  return {entry.revision, &leaf->shares[entry.share].keeper};
}

void Catalog::find_differences(const Node* earlier, const Node* later, unsigned shift,
                               std::vector<const Revision*>& found) {
  if (earlier == nullptr || earlier == later) return;
  for (std::size_t i = 0; i < fan_out; ++i) {
    if (shift > 0) {
      find_differences(
          static_cast<const Branch*>(earlier)->children[i].get(),
          later != nullptr ? static_cast<const Branch*>(later)->children[i].get() : nullptr,
          shift - bits_per_level, found);
      continue;
    }
    const Revision* revision = static_cast<const Leaf*>(earlier)->entries[i].revision;
    if (revision != nullptr &&
        (later == nullptr || static_cast<const Leaf*>(later)->entries[i].revision != revision)) {
      found.push_back(revision);
    }
  }
}

std::vector<const Revision*> Catalog::dropped_from(const Catalog& earlier) const {
  // Only catalogs with the same index have their names in the same slots.
  const bool comparable = index_ == earlier.index_;
  std::vector<const Revision*> found;
  find_differences(earlier.root_.get(), comparable ? root_.get() : nullptr, earlier.root_shift_,
                   found);
  if (!comparable) {
    std::erase_if(found,
                  [&](const Revision* revision) { return find(revision->name) == revision; });
  }
  return found;
}

std::vector<const Revision*> Catalog::set_after(std::uint64_t version) const {
  std::vector<const Revision*> revisions;
  visit_after(version, root_.get(), root_shift_,
              [&](const Leaf&, const Leaf::Entry& entry) { revisions.push_back(entry.revision); });
  return revisions;
}

std::vector<const Revision*> Catalog::sorted() const {
  std::vector<const Revision*> revisions = set_after(0);
  std::sort(revisions.begin(), revisions.end(),
            [](const Revision* a, const Revision* b) { return a->name < b->name; });
  return revisions;
}

void Catalog::set(const Revision& revision, const Keeper& keeper) {
  Slot slot = next_slot_;
  const bool is_new = locate(revision.name, slot) == nullptr;
  if (is_new) slot = new_slot(revision.name);
  editable_leaf(slot).fill(slot % fan_out, revision, version_, keeper);
  next_slot_ = slot + 1;
  if (is_new) ++size_;
  if (is_new && is_unsaved(revision.name)) ++unsaved_;
}

bool Catalog::erase(std::string_view name) {
  Slot slot = 0;
  if (locate(name, slot) == nullptr) return false;
  const bool unsaved = is_unsaved(name);
  editable_leaf(slot).vacate(slot % fan_out);
  --size_;
  if (unsaved) --unsaved_;
  return true;
}

const Catalog::Leaf* Catalog::leaf_of(Slot slot) const noexcept {
  if (slot >> root_shift_ >= fan_out) return nullptr;
  const Node* node = root_.get();
  for (unsigned shift = root_shift_; shift > 0 && node != nullptr; shift -= bits_per_level) {
    node = static_cast<const Branch*>(node)->children[(slot >> shift) % fan_out].get();
  }
  return static_cast<const Leaf*>(node);
}

const Revision* Catalog::revision_in(Slot slot) const noexcept {
  const Leaf* leaf = leaf_of(slot);
  return leaf != nullptr ? leaf->entries[slot % fan_out].revision : nullptr;
}

/// Sets `slot` to the name's, if it has one. Names mostly come in the order of their slots, so the
/// one that it holds at first is tried before the index, which costs a hash and a cache miss.
const Revision* Catalog::locate(std::string_view name, Slot& slot) const noexcept {
  const Revision* revision = nullptr;
  const auto has_name = [&](Slot candidate) {
    revision = revision_in(slot = candidate);
    return revision != nullptr && revision->name == name;
  };
  return has_name(slot) || (index_ && index_->find(name, has_name)) ? revision : nullptr;
}

Catalog::Slot Catalog::new_slot(std::string_view name) {
  if (index_) {
    const auto vacant = index_->find(name, [&](Slot slot) { return revision_in(slot) == nullptr; });
    if (vacant) return *vacant;
  }
  if (!index_ || index_->full()) move_to_new_index();
  return index_->add(name);
}

/// Leaves vacant slots behind, so that names which come and go do not add up.
void Catalog::move_to_new_index() {
  Catalog fresh;
  fresh.version_ = version_;
  fresh.size_ = size_;
  fresh.index_ = std::make_shared<SlotIndex>(std::max(2 * size_, fan_out));
  while (fresh.index_->capacity() >> fresh.root_shift_ > fan_out) {
    fresh.root_shift_ += bits_per_level;
  }
  visit_after(0, root_.get(), root_shift_, [&](const Leaf& leaf, const Leaf::Entry& entry) {
    const Slot slot = fresh.index_->add(entry.revision->name);
    fresh.editable_leaf(slot).fill(slot % fan_out, *entry.revision, entry.version,
                                   leaf.shares[entry.share].keeper);
  });
  *this = std::move(fresh);
}

Catalog::Leaf& Catalog::editable_leaf(Slot slot) {
  std::shared_ptr<Node>* node = &root_;
  for (unsigned shift = root_shift_; shift > 0; shift -= bits_per_level) {
    node = &own<Branch>(*node, version_).children[(slot >> shift) % fan_out];
  }
  return own<Leaf>(*node, version_);
}

}  // namespace repliq::detail
