#include "store/catalog.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace repliq::detail {
namespace {

constexpr unsigned bits_per_level = 4;
constexpr std::size_t fan_out = std::size_t{1} << bits_per_level;
constexpr std::size_t leaf_capacity = 48;
constexpr unsigned hash_bits = std::numeric_limits<std::size_t>::digits;

std::size_t hash_of(std::string_view name) { return std::hash<std::string_view>()(name); }
std::size_t branch(std::size_t hash, unsigned shift) { return (hash >> shift) % fan_out; }

template <class Entries>
auto find_entry(Entries& entries, std::size_t hash, std::string_view name) {
  return std::find_if(entries.begin(), entries.end(), [&](const auto& entry) {
    return entry.hash == hash && entry.revision->name == name;
  });
}

}  // namespace

struct Catalog::Entry {
  std::size_t hash;
  std::uint64_t version;
  RevisionRef revision;
};

/// A leaf has no children, and any other node no entries.
struct Catalog::Node {
  std::uint64_t version = 0;
  std::vector<std::shared_ptr<Node>> children;
  std::vector<Entry> entries;
};

const RevisionRef* Catalog::find(std::string_view name) const noexcept {
  const std::size_t hash = hash_of(name);
  const Node* node = root_.get();
  for (unsigned shift = 0; node != nullptr && !node->children.empty(); shift += bits_per_level) {
    node = node->children[branch(hash, shift)].get();
  }
  if (node == nullptr) return nullptr;
  const auto entry = find_entry(node->entries, hash, name);
  return entry == node->entries.end() ? nullptr : &entry->revision;
}

std::vector<const Revision*> Catalog::set_after(std::uint64_t version) const {
  std::vector<const Revision*> revisions;
  for (std::vector<const Node*> stack{root_.get()}; !stack.empty();) {
    const Node* node = stack.back();
    stack.pop_back();
    if (node == nullptr || node->version <= version) continue;
    for (const auto& child : node->children) stack.push_back(child.get());
    for (const Entry& entry : node->entries) {
      if (entry.version > version) revisions.push_back(entry.revision.get());
    }
  }
  return revisions;
}

std::vector<const Revision*> Catalog::sorted() const {
  std::vector<const Revision*> revisions = set_after(0);
  std::sort(revisions.begin(), revisions.end(),
            [](const Revision* a, const Revision* b) { return a->name < b->name; });
  return revisions;
}

void Catalog::set(RevisionRef revision) {
  const std::size_t hash = hash_of(revision->name);
  std::vector<Entry>& entries = own_leaf(hash).entries;
  const auto entry = find_entry(entries, hash, revision->name);
  if (entry != entries.end()) {
    *entry = {hash, version_, std::move(revision)};
  } else {
    entries.push_back({hash, version_, std::move(revision)});
    ++size_;
  }
}

bool Catalog::erase(std::string_view name) {
  if (find(name) == nullptr) return false;
  const std::size_t hash = hash_of(name);
  std::vector<Entry>& entries = own_leaf(hash).entries;
  entries.erase(find_entry(entries, hash, name));
  --size_;
  return true;
}

Catalog::Node& Catalog::own(std::shared_ptr<Node>& node) const {
  if (!node || node->version != version_) {
    node = node ? std::make_shared<Node>(*node) : std::make_shared<Node>();
    node->version = version_;
  }
  return *node;
}

/// The leaf for `hash`, editable and with room for one more entry.
Catalog::Node& Catalog::own_leaf(std::size_t hash) {
  Node* node = &own(root_);
  for (unsigned shift = 0;; shift += bits_per_level) {
    if (node->children.empty()) {
      if (node->entries.size() < leaf_capacity || shift >= hash_bits) return *node;
      node->children.resize(fan_out);
      for (Entry& entry : std::exchange(node->entries, {})) {
        own(node->children[branch(entry.hash, shift)]).entries.push_back(std::move(entry));
      }
    }
    node = &own(node->children[branch(hash, shift)]);
  }
}

}  // namespace repliq::detail
