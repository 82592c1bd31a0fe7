#include <cstdlib>
#include <memory_resource>

#include <dlfcn.h>
#include <fmt/core.h>

#include <repliq/repliq.hpp>

#include "churn.hpp"

namespace bench {
namespace {

constexpr std::size_t alignment = 256;
constexpr double kibibyte = 1024;

std::size_t steps(std::size_t when_measuring) { return check_only() ? 200 : when_measuring; }

Contender ours(const Churn& churn, const repliq::Allocator& allocator) {
  return churn.with(
      "repliq", [allocator](std::size_t bytes) { return allocator.allocate(bytes); },
      [allocator](void* block) { allocator.deallocate(block); });
}

Contender glibc(const Churn& churn) {
  const auto allocate = [](std::size_t bytes) {
    void* block = nullptr;
    return posix_memalign(&block, alignment, bytes) == 0 ? block : nullptr;
  };
  return churn.with("glibc", allocate, [](void* block) { std::free(block); });
}

Contender mimalloc(const Churn& churn) {
  // Linked, it would take the place of glibc's malloc.
  void* library = dlopen("libmimalloc.so.2", RTLD_NOW | RTLD_LOCAL);
  require(library != nullptr, "libmimalloc.so.2 to be installed");
  const auto allocate =
      reinterpret_cast<void* (*)(std::size_t, std::size_t)>(dlsym(library, "mi_malloc_aligned"));
  // Version 2.0.9 misaligns a request that is a multiple of its alignment.
  return churn.with(
      "mimalloc",
      [allocate](std::size_t bytes) {
        return allocate(bytes + (bytes % alignment == 0 ? 1 : 0), alignment);
      },
      reinterpret_cast<void (*)(void*)>(dlsym(library, "mi_free")));
}

/// Nanoseconds for each free and allocate: repliq's, glibc's and mimalloc's.
std::vector<double> race_allocators(const Churn& churn) {
  const repliq::Context context({.devices = "host"});
  return nanoseconds_each(
      churn.steps(), {ours(churn, context.memory().allocator({})), glibc(churn), mimalloc(churn)});
}

void small() {
  const auto times = race_allocators({256, steps(200'000), 256, 64 * kibibyte});
  report({"alloc.small", times[0], times[1], "glibc's posix_memalign", "ns",
          fmt::format("mimalloc {:.4g} ns", times[2])});
}

void mixed() {
  const auto times = race_allocators({256, steps(20'000), 256, 64 * kibibyte * kibibyte});
  report({"alloc.mixed", times[0], std::min(times[1], times[2]), "the faster of glibc and mimalloc",
          "ns", fmt::format("glibc {:.4g} ns, mimalloc {:.4g} ns", times[1], times[2])});
}

void scaling() {
  for (const std::size_t blocks : {1'000, 10'000, 100'000}) {
    const auto times = race_allocators({steps(blocks), steps(200'000), 256, 16 * kibibyte});
    report({fmt::format("alloc.live{}", blocks), times[0], times[1], "glibc's posix_memalign", "ns",
            fmt::format("mimalloc {:.4g} ns", times[2])});
  }
}

/// Cycles of 1,000 requests, each with its open and close.
void bump() {
  std::mt19937 random(1);
  std::vector<std::size_t> sizes(1000);
  for (std::size_t& size : sizes) size = 16 + random() % 4096;
  std::vector<void*> blocks(sizes.size());
  const auto check = [&] {
    for (std::size_t i = 1; i < sizes.size(); ++i) {
      require(static_cast<std::byte*>(blocks[i - 1]) + sizes[i - 1] <= blocks[i], "rising blocks");
    }
  };

  const std::size_t cycles = steps(2000);
  const repliq::Context context({.devices = "host"});
  const repliq::Workspace workspace = context.workspaces().get("bench", {.initial_bytes = 4 << 20});
  const auto with_workspace = [&] {
    for (std::size_t cycle = 0; cycle < cycles; ++cycle) {
      const repliq::WorkspaceScope scope = workspace.open();
      for (std::size_t i = 0; i < sizes.size(); ++i) blocks[i] = scope.allocate(sizes[i]);
    }
  };
  std::vector<std::byte> buffer(4 << 20);
  const auto with_monotonic = [&] {
    for (std::size_t cycle = 0; cycle < cycles; ++cycle) {
      std::pmr::monotonic_buffer_resource resource(buffer.data(), buffer.size());
      for (std::size_t i = 0; i < sizes.size(); ++i)
        blocks[i] = resource.allocate(sizes[i], alignment);
    }
  };
  const auto times = nanoseconds_each(
      cycles * sizes.size(), {{"repliq", with_workspace, check}, {"pmr", with_monotonic, check}});
  report({"workspace.bump", times[0], times[1], "std::pmr::monotonic_buffer_resource", "ns"});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_case(argc, argv,
                  {{"small", small}, {"mixed", mixed}, {"scaling", scaling}, {"bump", bump}});
}
