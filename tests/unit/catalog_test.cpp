#include "model/catalog.hpp"

#include <random>

#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::Catalog;
using detail::Revision;

/// Sets a revision without bytes, whose offset stands for its value.
std::weak_ptr<void> set(Catalog& catalog, const std::string& name, std::size_t value) {
  auto record = std::make_shared<std::pair<std::string, Revision>>(name, Revision{});
  record->second.name = record->first;
  record->second.offset = value;
  catalog.set(record->second, detail::Keeper(record, nullptr));
  return record;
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
        set(catalog, name, model[name] = version);
      }
    }
    history.emplace_back(catalog, model);
  }

  for (auto& [catalog, model] : history) {
    ASSERT_EQ(catalog.size(), model.size());
    ASSERT_EQ(contents_of(catalog.sorted()), model);
    for (const auto& [name, value] : model) ASSERT_EQ(catalog.find(name)->offset, value);
    ASSERT_EQ(catalog.find("absent"), nullptr);
    const std::size_t base = catalog.version() / 2;
    std::erase_if(model, [&](const auto& entry) { return entry.second <= base; });
    ASSERT_EQ(contents_of(catalog.set_after(base)), model);
  }
}

TEST(Catalog, AChangeCopiesOnlyItsOwnLeafAndTheOldValueGoesWithItsVersion) {
  Catalog first(Catalog(), 1);
  std::vector<std::weak_ptr<void>> records(100'000);
  for (std::size_t i = 0; i < records.size(); ++i) records[i] = set(first, std::to_string(i), 1);
  Catalog second(first, 2);
  set(second, "7", 2);
  const auto kept_by = [&](long catalogs) {
    return std::count_if(records.begin(), records.end(),
                         [&](const auto& record) { return record.use_count() == catalogs; });
  };
  EXPECT_EQ(kept_by(2), 63);
  first = {};
  EXPECT_EQ(kept_by(0), 1);
  EXPECT_TRUE(records[7].expired());
}

TEST(Catalog, ADiscardedVersionLeavesNoTrace) {
  Catalog base(Catalog(), 1);
  set(base, "kept", 1);
  for (std::size_t attempt = 0; attempt < 500; ++attempt) {
    Catalog next(base, 2);
    ASSERT_EQ(next.find(std::to_string(attempt - 1)), nullptr);
    set(next, std::to_string(attempt), 2);
    ASSERT_EQ(contents_of(next.sorted()), (Contents{{"kept", 1}, {std::to_string(attempt), 2}}));
  }
  EXPECT_EQ(contents_of(base.sorted()), (Contents{{"kept", 1}}));
}

}  // namespace
}  // namespace repliq::test
