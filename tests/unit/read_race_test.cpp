#include "io/read_race.hpp"

#include <fstream>

#include <fcntl.h>
#include <unistd.h>

#include "io/file.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::ReadRace;
using namespace std::chrono_literals;

constexpr std::size_t trial = ReadRace::trial_bytes;

TEST(ReadRaces, NeverGoDirectWhileTheFileIsCached) {
  ReadRace race;
  for (int round = 0; round < 5; ++round) {
    race.note(false, trial, trial / 4, 1s);
    EXPECT_FALSE(race.next_is_direct());
  }
  race.note(false, trial, trial, 1s);
  EXPECT_TRUE(race.next_is_direct());
  race.rule_out_direct();
  EXPECT_FALSE(race.next_is_direct());
}

TEST(ReadRaces, KeepToTheFasterWay) {
  for (const auto direct_time : {900ms, 1100ms}) {
    ReadRace race;
    race.note(false, trial, trial, 1s);
    race.note(true, trial, trial, direct_time);
    EXPECT_EQ(race.next_is_direct(), direct_time < 1s);
  }
}

TEST(ReadRaces, GiveAnUncachedFilesBytesFromAnyOffsetUpToItsEnd) {
  const Bytes bytes = pattern(trial + 9 * mebibyte + 77, 1);
  const std::string path = ::testing::TempDir() + "repliq-direct-" + std::to_string(getpid());
  std::ofstream(path).write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  const detail::InputFile file(path);
  const detail::Descriptor same(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::filesystem::remove(path);
  fsync(same.get());
  posix_fadvise(same.get(), 0, 0, POSIX_FADV_DONTNEED);

  Bytes read(bytes.size());
  const auto rest = std::as_writable_bytes(std::span(read));
  file.read(0, rest.first(trial + 5));
  file.read(trial + 5, rest.subspan(trial + 5));
  EXPECT_TRUE(read == bytes);
}

}  // namespace
}  // namespace repliq::test
