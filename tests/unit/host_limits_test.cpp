#include <filesystem>
#include <fstream>
#include <map>

#include <gtest/gtest.h>
#include <unistd.h>

#include "core/cgroups.hpp"
#include "device/host/pages.hpp"

namespace repliq::detail {
namespace {

/// Made-up files, in place of /proc/self/cgroup and /sys/fs/cgroup.
class MadeUpCgroups : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  Cgroups with(const std::map<std::string, std::string>& files) const {
    for (const auto& [name, text] : files) {
      std::filesystem::create_directories((root_ / name).parent_path());
      std::ofstream(root_ / name) << text << '\n';
    }
    return {root_ / "membership", root_ / "fs"};
  }
  static std::string mebibytes(std::size_t count) { return std::to_string(count * mib); }

 private:
  std::filesystem::path root_ =
      std::filesystem::temp_directory_path() / ("cgroups-" + std::to_string(getpid()));
};

TEST_F(MadeUpCgroups, V2TakesTheTightestAncestorAndCountsPageCacheAsFree) {
  const Cgroups groups =
      with({{"membership", "0::/pod/a:b"},
            {"fs/pod/memory.max", mebibytes(640)},
            {"fs/pod/memory.current", mebibytes(600)},
            {"fs/pod/memory.stat", "file 999999999\nshmem 5\nactive_file " + mebibytes(30) +
                                       "\ninactive_file " + mebibytes(70)},
            {"fs/pod/memory.swap.max", mebibytes(50)},
            {"fs/pod/memory.swap.current", mebibytes(10)},
            {"fs/pod/cpu.max", "max 100000"},
            {"fs/pod/a:b/memory.max", "max"},
            {"fs/pod/a:b/cpu.max", "250000 100000"}});
  // A sixty-fourth of the limit is kept back.
  EXPECT_EQ(groups.available_bytes(0), 130 * mib);
  EXPECT_EQ(groups.available_bytes(gib), 170 * mib);
  EXPECT_EQ(groups.cpu_quota(), 3);
  EXPECT_EQ(with({{"fs/pod/memory.current", mebibytes(900)}}).available_bytes(0), 0);
}

TEST_F(MadeUpCgroups, V1FindsAContainersGroupAtTheRootOfItsMount) {
  const Cgroups groups =
      with({{"membership", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n1:name=systemd:/"},
            {"fs/memory/memory.limit_in_bytes", mebibytes(640)},
            {"fs/memory/memory.usage_in_bytes", mebibytes(600)},
            {"fs/memory/memory.memsw.limit_in_bytes", mebibytes(700)},
            {"fs/memory/memory.memsw.usage_in_bytes", mebibytes(620)},
            {"fs/memory/memory.stat", "inactive_file 7\ntotal_inactive_file " + mebibytes(100)},
            {"fs/cpu/cpu.cfs_quota_us", "50000"},
            {"fs/cpu/cpu.cfs_period_us", "100000"}});
  EXPECT_EQ(groups.available_bytes(0), 130 * mib);
  EXPECT_EQ(groups.available_bytes(gib), 170 * mib);
  EXPECT_EQ(groups.cpu_quota(), 1);
}

TEST_F(MadeUpCgroups, WithoutLimitsHoldNothingBack) {
  for (const Cgroups& groups :
       {with({}), with({{"membership", "4:memory:/\n3:cpu:/"},
                        {"fs/memory/memory.limit_in_bytes", "9223372036854771712"},
                        {"fs/cpu/cpu.cfs_quota_us", "-1"},
                        {"fs/cpu/cpu.cfs_period_us", "100000"}})}) {
    EXPECT_GT(groups.available_bytes(0), std::size_t{1} << 50);
    EXPECT_GT(groups.cpu_quota(), 1000);
  }
}

TEST(GrowableRanges, LeaveAddressesForTheNextContextsHoweverManyRanksANodeHas) {
  constexpr std::size_t ranges = 8192;  // At twice the memory each, they would not fit even once.
  std::vector<AddressRange> reserved;
  for (int context = 0; context < 3; ++context) {
    const std::size_t bytes = growable_range_bytes(ranges);
    EXPECT_GT(bytes, gib);
    for (std::size_t range = 0; range < ranges; ++range) reserved.emplace_back(bytes);
  }
}

}  // namespace
}  // namespace repliq::detail
