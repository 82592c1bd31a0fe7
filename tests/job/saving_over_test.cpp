// What a save does to the files that are there already, and to other saves and loads.

#include <atomic>
#include <filesystem>
#include <fstream>
#include <future>

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "support/job.hpp"

namespace repliq::test {
namespace {

namespace fs = std::filesystem;

class SavingOver : public JobTest {
 protected:
  static constexpr std::size_t shard_each = sizeof(float);

  /// A version whose `count` arrays all hold `value`.
  Snapshot version_of(float value, int count = 3) {
    const Floats values{value};
    std::vector<NamedArray> arrays;
    arrays.reserve(count);
    for (int i = 0; i < count; ++i) arrays.push_back({std::to_string(i), Array::borrow(values)});
    source.broadcast(arrays, 0);
    return source.snapshot();
  }
  void save_once(float value, const fs::path& path, std::size_t shard_bytes = shard_each) {
    const Snapshot version = version_of(value);
    on_first_rank([&] { save(version, path, {.shard_bytes = shard_bytes}); });
  }
  static void on_first_rank(const std::function<void()>& step) {
    barrier();
    if (world_rank() == 0) step();
    barrier();
  }
  std::set<float> loaded_from(const fs::path& path) {
    load(store, path, {.replace = true});
    std::set<float> values;
    for (const ArrayInfo& array : store.snapshot().list()) {
      values.insert(read_back<float>(context, store.get(array.name))[0]);
    }
    return values;
  }
  std::set<unsigned> modes() const {
    std::set<unsigned> found;
    for (const std::string& name : folder.names()) {
      found.insert(static_cast<unsigned>(fs::status(folder / name).permissions()));
    }
    return found;
  }

  Store source{context, "source"};
  const SharedFolder folder;
};

TEST_F(SavingOver, LeavesCheckpointsWithSimilarNamesAlone) {
  const std::vector<std::string> names{
      "ckpt.1000",        "ckpt.2000",          "ckpt",
      "ckpt.safetensors", "ckpt-2.safetensors", "ckpt.1000.safetensors"};
  for (const std::size_t shard_bytes : {shard_each, shard_each, std::size_t{0}}) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      save_once(static_cast<float>(i), folder / names[i], shard_bytes);
    }
    for (std::size_t i = 0; i < names.size(); ++i) {
      EXPECT_THAT(loaded_from(folder / names[i]), ElementsAre(i)) << names[i];
    }
  }
  EXPECT_EQ(folder.names().size(), names.size());
}

TEST_F(SavingOver, KeepsShardsThatAnotherIndexNames) {
  // Release 0.1 gave the shards of ckpt.1 and of ckpt.2 the names of those of ckpt.
  save_once(1, folder / "ckpt");
  on_first_rank([&] {
    fs::copy(folder / "ckpt.index.json", folder / "ckpt.1.index.json");
    fs::rename(folder / "ckpt.index.json", folder / "ckpt.2.index.json");
  });
  save_once(2, folder / "ckpt.2", 0);
  save_once(3, folder / "ckpt");
  save_once(3, folder / "ckpt", 0);
  EXPECT_THAT(loaded_from(folder / "ckpt.1"), ElementsAre(1));
  save_once(4, folder / "ckpt.1", 0);
  EXPECT_THAT(folder.names(), ElementsAre("ckpt", "ckpt.1", "ckpt.2"));
}

TEST_F(SavingOver, KeepsAWholeCheckpointThatTheOldIndexNames) {
  save_once(1, folder / "model-base.safetensors", 0);
  on_first_rank([&] {
    std::ofstream(folder / "model.safetensors.index.json")
        << R"({"weight_map": {"0": "model-base.safetensors"}})";
  });
  save_once(2, folder / "", 0);
  EXPECT_THAT(folder.names(), ElementsAre("model-base.safetensors", "model.safetensors"));
}

TEST_F(SavingOver, OverlappingSavesAndLoadsSeeWholeVersions) {
  const std::vector<Snapshot> versions{version_of(1), version_of(2), version_of(3)};
  const fs::path path = folder / "run.safetensors";
  save_once(1, path);
  const auto keep_saving = [&](std::size_t first) {
    for (std::size_t i = first; i < first + 12; ++i) {
      save(versions[(i + context.rank()) % 3], path, {.shard_bytes = i % 4 * shard_each});
    }
  };
  std::array savers{std::async(std::launch::async, keep_saving, 0),
                    std::async(std::launch::async, keep_saving, 1)};
  const auto is_running = [](const auto& saver) {
    return saver.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  };
  for (int turn = 0; sum_over_ranks(std::ranges::count_if(savers, is_running)) > 0; ++turn) {
    EXPECT_EQ(loaded_from(turn % 2 == 0 ? path : folder / "").size(), 1);
    EXPECT_EQ(store.snapshot().list().size(), 3);
  }
  for (auto& saver : savers) saver.get();
  const std::size_t files = inspect(path).files.size();
  EXPECT_EQ(folder.names().size(), files == 1 ? 1 : files + 1);
}

TEST_F(SavingOver, ALoadThatCannotKeepItsShardsOpenStartsOver) {
  constexpr int shards = 80;
  Floats large(mebibyte, 1);  // So that the load reports progress before the last shard.
  source.broadcast({{"!", Array::borrow(large)}}, 0);
  const Snapshot older = version_of(1, shards);
  std::ranges::fill(large, 2);
  source.broadcast({{"!", Array::borrow(large)}}, 0);
  const Snapshot newer = version_of(2, shards);
  on_first_rank([&] { save(older, folder / "", {.shard_bytes = shard_each}); });

  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit scarce{256, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &scarce);
  bool saved = false;
  load(store, folder / "", {.progress = [&](std::size_t, std::size_t) {
         if (!std::exchange(saved, true)) save(newer, folder / "", {.shard_bytes = shard_each});
       }});
  setrlimit(RLIMIT_NOFILE, &before);
  const Floats first = read_back<float>(context, store.get("0"));
  for (int i = 0; i < shards; ++i) EXPECT_TRUE(holds(std::to_string(i), first));
  EXPECT_TRUE(holds("!", Floats(mebibyte, first[0])));
}

TEST_F(SavingOver, ClearsAwayWhatAKilledSaveLeft) {
  save_once(1, folder / "");
  const std::string orphan = "model-00001-of-00009.safetensors";
  const std::string kept = "model-00001-of-00003.safetensors";
  on_first_rank([&] {
    for (const char* name : {orphan.c_str(), ".repliq-old.tmp", ".repliq-new.tmp", "notes.txt"}) {
      std::ofstream(folder / name) << "x";
    }
    fs::last_write_time(folder / ".repliq-old.tmp",
                        fs::file_time_type::clock::now() - std::chrono::hours(25));
    std::ofstream(folder / ".model.repliq-lock") << orphan << '\0' << "notes.txt" << '\0' << kept;
  });
  save_once(2, folder / "", 0);
  EXPECT_THAT(folder.names(), ElementsAre(".repliq-new.tmp", "model.safetensors", "notes.txt"));
}

TEST_F(SavingOver, FilesHaveNoNamesUntilTheyAreAllWritten) {
  const Snapshot version = version_of(1);
  const int probe = open((folder / "").c_str(), O_TMPFILE | O_WRONLY, 0600);
  if (probe < 0) GTEST_SKIP() << "this file system has no files without names";
  close(probe);
  const Progress look = [&](std::size_t, std::size_t) { EXPECT_THAT(folder.names(), IsEmpty()); };
  on_first_rank([&] { save(version, folder / "", {.shard_bytes = shard_each, .progress = look}); });
}

TEST_F(SavingOver, GivesEveryFileTheNarrowestModeOfTheOldOnes) {
  save_once(1, folder / "");
  on_first_rank([&] {
    for (const std::string& name : folder.names()) chmod((folder / name).c_str(), 0664);
    chmod((folder / "model-00002-of-00003.safetensors").c_str(), 0640);
  });
  for (const std::size_t shard_bytes : {shard_each, std::size_t{0}, 2 * shard_each}) {
    save_once(2, folder / "", shard_bytes);
    EXPECT_THAT(modes(), ElementsAre(0640));
  }
}

TEST_F(SavingOver, ALinkIntoAClosedFolderBecomesAPrivateFile) {
  const SharedFolder closed;
  save_once(1, closed / "inner/blob", 0);
  on_first_rank([&] {
    chmod((closed / "inner/blob").c_str(), 0644);
    chmod((closed / "inner").c_str(), 0700);
    fs::create_symlink(closed / "inner/blob", folder / "model.safetensors");
  });
  save_once(2, folder / "", 0);
  EXPECT_THAT(modes(), ElementsAre(0600));
  EXPECT_THAT(loaded_from(closed / "inner/blob"), ElementsAre(1));
}

TEST_F(SavingOver, KeepsTheGroupAndTheAccessControlList) {
  const fs::path path = folder / "model.safetensors";
  save_once(1, path, 0);
  // The owner and user 4242 may read, and the file's own group may not.
  using namespace std::string_literals;
  const std::string acl =
      "\2\0\0\0\1\0\6\0\xff\xff\xff\xff\2\0\4\0\x92\x10\0\0\4\0\0\0\xff\xff\xff\xff"
      "\x10\0\4\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff"s;
  const char* attribute = "system.posix_acl_access";
  const bool set = setxattr(path.c_str(), attribute, acl.data(), acl.size(), 0) == 0 &&
                   chown(path.c_str(), -1, 4243) == 0;
  if (sum_over_ranks(set ? 0 : 1) > 0) GTEST_SKIP() << "needs root, and access control lists";
  save_once(2, path);
  for (const std::string& name : folder.names()) {
    std::string found(acl.size(), ' ');
    getxattr((folder / name).c_str(), attribute, found.data(), found.size());
    EXPECT_EQ(found, acl) << name;
    struct stat status {};
    stat((folder / name).c_str(), &status);
    EXPECT_EQ(status.st_gid, 4243) << name;
  }
}

TEST_F(SavingOver, AnOldValueNeverPassesForAnArrayThatNoShardHas) {
  save_once(1, folder / "shard.safetensors", 0);
  on_first_rank([&] {
    std::ofstream(folder / "model.safetensors.index.json")
        << R"({"weight_map": {"0": "shard.safetensors", "head": "shard.safetensors"}})";
  });
  for (const Sync mode : {Sync::immediate, Sync::lazy}) {
    Store target(context, "target", {.mode = mode});
    load(target, folder / "");
    const Floats old{7};
    target.broadcast({{"head", Array::borrow(old)}}, 0);
    EXPECT_THAT(message_of<AgreedError>([&] { load(target, folder / ""); }),
                HasSubstr(R"(names array "head", but no shard has it)"));
    EXPECT_EQ(target.version(), 2);
    load(target, folder / "", {.replace = true});
    EXPECT_FALSE(target.contains("head"));
  }
}

}  // namespace
}  // namespace repliq::test
