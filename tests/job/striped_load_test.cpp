#include <atomic>
#include <cerrno>
#include <filesystem>
#include <map>

#include <dlfcn.h>
#include <unistd.h>

#include "support/job.hpp"

namespace repliq::test {
namespace {

enum class Storage { sound, broken, truncated };

std::atomic<Storage> storage = Storage::sound;
std::atomic<std::uint64_t> payload_read = 0;

}  // namespace
}  // namespace repliq::test

/// Takes the place of the C library's. Headers are shorter than the reads that it counts or spoils.
extern "C" [[gnu::visibility("default")]] ssize_t pread(int fd, void* buf, size_t nbytes,
                                                        off_t offset) {
  using namespace repliq::test;
  static const auto next = reinterpret_cast<decltype(&pread)>(dlsym(RTLD_NEXT, "pread"));
  if (nbytes < kibibyte) return next(fd, buf, nbytes, offset);
  payload_read += nbytes;
  if (storage == Storage::sound) return next(fd, buf, nbytes, offset);
  errno = EIO;
  return storage == Storage::broken ? -1 : 0;
}

namespace repliq::test {
namespace {

namespace fs = std::filesystem;

class StripedLoads : public JobTest {
 protected:
  void TearDown() override { storage = Storage::sound; }

  /// Saved by this rank alone.
  void write(const fs::path& path, std::uint64_t seed) const {
    Context alone({.devices = "host", .alone = true});
    Store source(alone, "source");
    for (const auto& [name, size] : sizes) {
      const Bytes values = pattern(size, seed + size);
      source.broadcast({{name, Array::borrow(values)}}, 0);
    }
    save(source, path, {.shard_bytes = mebibyte});
  }
  void write_shared(std::uint64_t seed) const {
    barrier();
    if (context.rank() == 0) write(path, seed);
    barrier();
    payload_read = 0;
  }
  void expect_loaded(std::uint64_t seed) {
    for (const auto& [name, size] : sizes) EXPECT_TRUE(holds(name, pattern(size, seed + size)));
  }

  static constexpr std::size_t total = 2 * mebibyte;
  const std::map<std::string, std::size_t> sizes{
      {"a", 5000}, {"b", 3 * total / 4 - 5001}, {"c", 0}, {"d", total / 4 + 1}};
  const SharedFolder folder;
  const fs::path path = folder / "model.safetensors";
};

TEST_F(StripedLoads, ReadEachByteOnceAndAnEqualShareOnEachRank) {
  for (const bool on_devices : {false, true}) {
    write_shared(on_devices ? 1 : 2);
    load(store, folder / "", {.on_devices = on_devices});
    EXPECT_NEAR(static_cast<double>(sum_over_ranks(payload_read)), total, 4 * kibibyte);
    EXPECT_NEAR(static_cast<double>(payload_read), 1.0 * total / context.ranks(), 200 * kibibyte);
    expect_loaded(on_devices ? 1 : 2);
  }
  payload_read = 0;
  load(store, folder / "", {.root = last_rank(), .striped = false});
  EXPECT_EQ(payload_read, context.rank() == last_rank() ? total : 0);
}

TEST_F(StripedLoads, TakeNothingFromOtherFilesUnderTheSamePath) {
  NEEDS_RANKS(2);
  // The last rank's files have the same names, headers, sizes and times, and other values.
  const bool is_odd = context.rank() == last_rank();
  const fs::path own = folder / (is_odd ? "odd" : "usual");
  if (is_odd || context.rank() == 0) {
    fs::create_directory(own);
    write(own, is_odd ? 2 : 1);
    for (const fs::directory_entry& file : fs::directory_iterator(own))
      fs::last_write_time(file, fs::file_time_type() - std::chrono::years(160));
  }
  barrier();
  const fs::path before = fs::current_path();
  fs::current_path(own);
  payload_read = 0;
  load(store, "/proc/self/cwd");
  fs::current_path(before);
  EXPECT_EQ(payload_read == 0, is_odd);
  expect_loaded(1);
}

TEST_F(StripedLoads, GiveOneRanksReadErrorToAllAndChangeNothing) {
  write_shared(1);
  load(store, folder / "");
  write_shared(2);
  for (const Storage fault : {Storage::broken, Storage::truncated}) {
    const bool is_broken = fault == Storage::broken;
    const char* words = is_broken ? "Input/output error" : "truncated";
    if (context.rank() == last_rank()) storage = fault;
    const auto error =
        thrown_by<AgreedError>([&] { load(store, folder / "", {.on_devices = is_broken}); });
    storage = Storage::sound;
    EXPECT_EQ(error.code(), ErrorCode::file);
    EXPECT_THAT(error.what(), AllOf(HasSubstr(words), HasSubstr(".safetensors")));
    EXPECT_THAT(error.ranks(), ElementsAre(last_rank()));
    EXPECT_EQ(store.version(), 1);
    expect_loaded(1);
  }
  load(store, folder / "");
  expect_loaded(2);
}

TEST_F(StripedLoads, RefuseAFileThatWasWrittenToSinceItWasOpened) {
  write_shared(1);
  const Checkpoint checkpoint(context, folder / "");
  if (context.rank() == 0) {
    for (const fs::path& file : inspect(folder / "").files)
      fs::last_write_time(file, fs::last_write_time(file) + std::chrono::seconds(1));
  }
  EXPECT_THAT(message_of<AgreedError>([&] { checkpoint.load(store, {"b"}); }),
              HasSubstr("changed while being read"));
}

TEST_F(StripedLoads, InPartsKeepToTheVersionThatWasOpened) {
  write_shared(1);
  const Checkpoint checkpoint(context, context.rank() == 0 ? folder / "" : "", {.replace = true});
  std::map<std::string, std::size_t> listed;
  for (const ArrayInfo& array : checkpoint.arrays()) listed[array.name] = array.bytes;
  EXPECT_EQ(listed, sizes);
  for (const auto& [name, size] : sizes) {
    checkpoint.load(store, {name});
    EXPECT_TRUE(holds(name, pattern(size, 1 + size)));
    EXPECT_EQ(store.snapshot().size(), 1);
    if (name == "a") write_shared(2);
  }
  EXPECT_THAT(message_of<AgreedError>([&] { checkpoint.load(store, {"e"}); }),
              HasSubstr("no array \"e\""));
}

}  // namespace
}  // namespace repliq::test
