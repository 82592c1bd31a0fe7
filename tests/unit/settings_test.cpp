#include "core/settings.hpp"

#include <cstdlib>

#include "support/values.hpp"

namespace repliq::test {
namespace {

using namespace std::chrono_literals;
using detail::parse_devices;
using detail::resolve;

/// Sets an environment variable for a scope.
class Variable {
 public:
  // NOLINTBEGIN(concurrency-mt-unsafe)
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  ~Variable() { unsetenv(name_); }
  // NOLINTEND(concurrency-mt-unsafe)

 private:
  const char* name_;
};

TEST(Settings, SizesAndDurationsTakeUnits) {
  EXPECT_EQ(parse_size("4096"), 4096);
  EXPECT_EQ(parse_size("512MiB"), 512 * mebibyte);
  EXPECT_EQ(parse_size("1.5 gb"), 1'500'000'000);
  EXPECT_EQ(parse_size("2k"), 2048);
  EXPECT_EQ(detail::parse_duration("2.5"), 2500ms);
  EXPECT_EQ(detail::parse_duration("10min"), 600s);
  EXPECT_EQ(format_size(1023), "1023 B");
  EXPECT_EQ(format_size(3 * mebibyte / 2), "1.5 MiB");
  for (const char* bad : {"", "MiB", "-1", "1,5GB", "12 parsecs", "nan", "1e30"}) {
    EXPECT_THAT(message_of([&] { parse_size(bad); }), HasSubstr("is not a size")) << bad;
  }
}

TEST(Settings, DeviceListsParse) {
  EXPECT_EQ(parse_devices("host:3").host_devices, 3);
  EXPECT_THAT(parse_devices("cuda:2,0,0").ordinals, ElementsAre(2, 0, 0));
  EXPECT_THAT(parse_devices("cuda").ordinals, IsEmpty());
  for (const std::string bad :
       {"", "tpu", "host:0", "host:65", "host:2x", "cuda:", "cuda:0,", "cuda:-1"}) {
    EXPECT_THAT(message_of([&] { parse_devices(bad); }),
                HasSubstr("unknown device \"" + bad + "\""));
  }
}

TEST(Settings, CodeOutranksVariablesWhichOutrankDefaults) {
  EXPECT_EQ(resolve({}).bucket_bytes, 128 * mebibyte);
  const Variable bucket("REPLIQ_BUCKET_BYTES", "8MiB");
  const Variable nccl("REPLIQ_NCCL", "Off");
  EXPECT_EQ(resolve({}).bucket_bytes, 8 * mebibyte);
  EXPECT_FALSE(resolve({}).nccl);
  EXPECT_EQ(resolve({.bucket_bytes = 4096}).bucket_bytes, 4096);
}

TEST(Settings, ABadOptionIsNamed) {
  EXPECT_EQ(message_of([] { resolve({.threads = 0}); }),
            "option threads: 0 is not between 1 and 256");
  EXPECT_THAT(message_of([] { resolve({.chunk_bytes = 1}); }),
              HasSubstr("option chunk_bytes: 1 B"));
}

TEST(Settings, EachMemoryVariableReachesItsSetting) {
  const std::array<Variable, 10> variables{{{"REPLIQ_ALLOCATOR", "cache_host"},
                                            {"REPLIQ_CACHE_LIMIT", "512MiB"},
                                            {"REPLIQ_HOST_CACHE_LIMIT", "2"},
                                            {"REPLIQ_LARGEST_CACHED_BLOCK", "3"},
                                            {"REPLIQ_PREALLOCATE", "4"},
                                            {"REPLIQ_SUB_TENSOR_CACHE", "5"},
                                            {"REPLIQ_RECLAIM_EVERY", "6"},
                                            {"REPLIQ_RECLAIM_WINDOW", "7ms"},
                                            {"REPLIQ_RECLAIM_PERIOD", "8s"},
                                            {"REPLIQ_WORKSPACE_DEBUG", "Bypass"}}};
  const detail::Settings settings = resolve({});
  EXPECT_EQ(settings.allocator, AllocatorMode::cache_host);
  EXPECT_THAT(
      (std::array{settings.cache_limit, settings.host_cache_limit, settings.largest_cached_block,
                  settings.preallocate, settings.sub_tensor_cache}),
      ElementsAre(512 * mebibyte, 2, 3, 4, 5));
  EXPECT_EQ(settings.reclaim, (ReclaimPolicy{6, 7ms, 8s}));
  EXPECT_EQ(settings.workspace_debug, WorkspaceDebug::bypass);
}

TEST(Settings, BadVariablesAreNamed) {
  for (const auto& [name, value] :
       std::map<std::string, const char*>{{"REPLIQ_TIMEOUT", "0"},
                                          {"REPLIQ_CHUNK_BYTES", "2GiB"},
                                          {"REPLIQ_THREADS", "many"},
                                          {"REPLIQ_SHARED_MEMORY", "2"},
                                          {"REPLIQ_ALLOCATOR", "pool"},
                                          {"REPLIQ_CACHE_LIMIT", "half"},
                                          {"REPLIQ_RECLAIM_EVERY", "-1"},
                                          {"REPLIQ_RECLAIM_PERIOD", "often"},
                                          {"REPLIQ_WORKSPACE_DEBUG", "on"},
                                          {"REPLIQ_LOG_LEVEL", "loud"}}) {
    const Variable variable(name.c_str(), value);
    EXPECT_THAT(message_of([] { resolve({}); }), ::testing::StartsWith(name + ": "));
  }
}

}  // namespace
}  // namespace repliq::test
