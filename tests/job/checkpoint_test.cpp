#include <filesystem>
#include <fstream>

#include "support/job.hpp"

namespace repliq::test {
namespace {

namespace fs = std::filesystem;

class Checkpoints : public JobTest {
 protected:
  /// Fills a store of its own, and saves it from rank 0.
  void write(const fs::path& path, std::uint64_t seed, std::size_t shard_bytes = 0) {
    Store source(context, "source");
    if (context.rank() == 0) {
      Transaction change = source.begin();
      for (const auto& [name, size] : sizes) {
        const Bytes values = pattern(size, seed + size);
        change.set(name, Array::borrow(values));
      }
      change.set_metadata("seed", std::to_string(seed));
      change.commit();
      save(source, path, {.shard_bytes = shard_bytes});
    }
    barrier();
  }
  void expect_loaded(std::uint64_t seed) {
    for (const auto& [name, size] : sizes) EXPECT_TRUE(holds(name, pattern(size, seed + size)));
    EXPECT_EQ(store.snapshot().metadata().at("seed"), std::to_string(seed));
  }

  const std::map<std::string, std::size_t> sizes{
      {"a \"quoted\"\n", 3}, {"b/é", 5 * mebibyte + 1}, {"c", 0}, {"d", 40'000}, {"e", 900}};
  const SharedFolder folder;
};

TEST_F(Checkpoints, LoadFromAnyRootThatAloneSeesTheFiles) {
  write(folder / "one.safetensors", 1);
  std::size_t reported = 0;
  const SyncReport report =
      load(store, context.rank() == last_rank() ? folder / "one.safetensors" : "/nowhere",
           {.root = last_rank(), .progress = [&](std::size_t done, std::size_t total) {
              EXPECT_GT(done, std::exchange(reported, done));
              EXPECT_LE(done, total);
            }});
  EXPECT_EQ(report.arrays, sizes.size());
  EXPECT_EQ(reported, context.rank() == last_rank() ? report.bytes : 0);
  EXPECT_EQ(store.writer(), last_rank());
  expect_loaded(1);
}

TEST_F(Checkpoints, MergeIntoTheStoreUnlessAskedToReplace) {
  write(folder / "one.safetensors", 1);
  const Floats values{1};
  store.broadcast({{"extra", Array::borrow(values)}, {"d", Array::borrow(values)}}, 0);
  load(store, folder / "one.safetensors");
  EXPECT_TRUE(holds("extra", values));
  load(store, folder / "one.safetensors", {.replace = true});
  EXPECT_FALSE(store.contains("extra"));
  expect_loaded(1);
}

TEST_F(Checkpoints, ReplaceEachOtherInEitherForm) {
  const fs::path path = folder / "model.safetensors";
  const auto save_and_load = [&](std::uint64_t seed, std::size_t shard_bytes) {
    write(path, seed, shard_bytes);
    load(store, seed % 2 == 0 ? path : folder / "");
    expect_loaded(seed);
    std::vector<std::string> names = folder.names();
    barrier();
    return names;
  };
  EXPECT_THAT(save_and_load(1, 0), ElementsAre("model.safetensors"));
  EXPECT_THAT(save_and_load(2, mebibyte),
              ElementsAre("model-00001-of-00003.safetensors", "model-00002-of-00003.safetensors",
                          "model-00003-of-00003.safetensors", "model.safetensors.index.json"));
  EXPECT_THAT(save_and_load(3, mebibyte),
              AllOf(::testing::SizeIs(4), Contains("model-00001-of-00003b.safetensors")));
  EXPECT_THAT(save_and_load(4, 100 * mebibyte), ElementsAre("model.safetensors"));
}

TEST_F(Checkpoints, AMissingOrTruncatedShardFailsAllRanksAndChangesNothing) {
  write(folder / "old.safetensors", 1);
  load(store, folder / "old.safetensors");
  write(folder / "new/", 2, mebibyte);
  const fs::path shard = folder / "new/model-00003-of-00003.safetensors";
  if (context.rank() == 0) fs::resize_file(shard, fs::file_size(shard) - 1);
  const auto truncated = thrown_by<AgreedError>([&] { load(store, folder / "new"); });
  EXPECT_EQ(truncated.code(), ErrorCode::file);
  EXPECT_THAT(truncated.what(), HasSubstr(shard.native() + "\": it is truncated"));
  if (context.rank() == 0) fs::remove(shard);
  EXPECT_THAT(message_of<AgreedError>([&] { load(store, folder / "new"); }),
              HasSubstr(shard.native() + "\": cannot open it: No such file"));
  EXPECT_EQ(store.version(), 1);
  expect_loaded(1);
}

TEST_F(Checkpoints, AnErrorInMidLoadLeavesTheOldVersion) {
  write(folder / "old.safetensors", 1);
  write(folder / "new.safetensors", 2);
  load(store, folder / "old.safetensors");
  const Progress cancel = [](std::size_t, std::size_t) { throw std::runtime_error("cancelled"); };
  EXPECT_THAT(message_of<AgreedError>(
                  [&] { load(store, folder / "new.safetensors", {.progress = cancel}); }),
              HasSubstr("cancelled"));
  expect_loaded(1);
  load(store, folder / "new.safetensors");
  expect_loaded(2);
}

TEST_F(Checkpoints, SaveAllWritesOncePerNodeOrOncePerRank) {
  write(folder / "source", 1);
  load(store, folder / "source");
  save_all(store, folder / "node.safetensors", {.shard_bytes = mebibyte});
  save_all(store, folder / "rank-{rank}.safetensors");
  EXPECT_EQ(folder.names().size(), 1 + 4 + context.ranks());
  for (const std::string& name : {"rank-" + std::to_string(last_rank()), std::string("node")}) {
    load(store, folder / (name + ".safetensors"), {.replace = true});
    expect_loaded(1);
  }
}

TEST_F(Checkpoints, OneRanksFailedSaveReplacesNoFile) {
  write(folder / "0.safetensors", 1);
  const Floats values{1};
  store.broadcast({{"w", Array::borrow(values)}}, 0);
  const Progress fail_last = [&](std::size_t, std::size_t) {
    if (context.rank() == last_rank()) throw std::runtime_error("cancelled");
  };
  EXPECT_THROW(save_all(store, folder / "{rank}.safetensors", {.progress = fail_last}),
               AgreedError);
  barrier();
  EXPECT_THAT(folder.names(), ElementsAre("0.safetensors"));
  EXPECT_EQ(inspect(folder / "0.safetensors").arrays.size(), sizes.size());
}

TEST_F(Checkpoints, NamesThatNoReaderWouldAcceptAreNotSaved) {
  const Floats values{1};
  for (const std::string name : {"__metadata__", "latin \xe9"}) {
    Store odd(context, "odd");
    odd.broadcast({{name, Array::borrow(values)}}, 0);
    EXPECT_THAT(message_of([&] { save(odd, folder / "odd"); }), HasSubstr("cannot save"));
  }
  barrier();
  EXPECT_THAT(folder.names(), IsEmpty());
}

}  // namespace
}  // namespace repliq::test
