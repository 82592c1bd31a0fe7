#include "store/catalog.hpp"

#include <random>

#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::Catalog;
using detail::Revision;

/// A revision without bytes, whose offset stands for its value.
detail::RevisionRef revision_of(const std::string& name, std::size_t value) {
  auto record = std::make_shared<std::pair<std::string, Revision>>(name, Revision{});
  record->second.name = record->first;
  record->second.offset = value;
  return {record, &record->second};
}

using Contents = std::map<std::string, std::size_t>;

Contents contents_of(const std::vector<const Revision*>& revisions) {
  Contents contents;
  for (const Revision* revision : revisions) contents.emplace(revision->name, revision->offset);
  return contents;
}

TEST(Catalog, EveryVersionStaysEqualToAPlainMap) {
  std::mt19937 random(3);
  std::vector<std::pair<Catalog, Contents>> history(1);
  for (std::size_t version = 1; version <= 40; ++version) {
    Catalog catalog(history.back().first, version);
    Contents model = history.back().second;
    for (std::size_t changes = random() % 600; changes > 0; --changes) {
      const std::string name = std::to_string(random() % 3000);
      if (random() % 4 == 0) {
        ASSERT_EQ(catalog.erase(name), model.erase(name) == 1);
      } else {
        catalog.set(revision_of(name, model[name] = version));
      }
    }
    history.emplace_back(catalog, model);
  }

  for (auto& [catalog, model] : history) {
    ASSERT_EQ(catalog.size(), model.size());
    ASSERT_EQ(contents_of(catalog.sorted()), model);
    for (const auto& [name, value] : model) ASSERT_EQ((*catalog.find(name))->offset, value);
    ASSERT_EQ(catalog.find("absent"), nullptr);
    const std::size_t base = catalog.version() / 2;
    std::erase_if(model, [&](const auto& entry) { return entry.second <= base; });
    ASSERT_EQ(contents_of(catalog.set_after(base)), model);
  }
}

TEST(Catalog, AChangeCopiesOnlyItsOwnLeaf) {
  Catalog first(Catalog(), 1);
  for (int i = 0; i < 100'000; ++i) first.set(revision_of(std::to_string(i), 1));
  Catalog second(first, 2);
  second.set(revision_of("7", 2));
  int copied = 0;
  for (int i = 0; i < 100'000; ++i)
    copied += first.find(std::to_string(i))->use_count() > 1 ? 1 : 0;
  EXPECT_LE(copied, 48);
}

}  // namespace
}  // namespace repliq::test
