
#include "memory/fixture.hpp"

namespace repliq::test {
namespace {

using Config = WorkspaceConfig;
using enum Config::Allocation;
using enum Config::Learning;
using enum Config::Spill;

class Policies : public MemoryTest {
 protected:
  /// With the alignment of ND4J's tests, whose numbers the first cases have.
  Workspace make(Config config, std::string_view name = "w") {
    config.alignment = 8;
    return spaces.get(name, config);
  }
  /// The capacity after each cycle.
  static std::vector<std::size_t> run(const Workspace& workspace, const std::vector<int>& cycles) {
    std::vector<std::size_t> capacities;
    for (const int bytes : cycles) {
      workspace.open().allocate(bytes);
      capacities.push_back(workspace.stats().capacity_bytes);
    }
    return capacities;
  }
  static std::vector<int> multiples(int step, int count) {
    std::vector<int> sizes(count);
    for (int i = 0; i < count; ++i) sizes[i] = step * (i + 1);
    return sizes;
  }
};

TEST_F(Policies, Overallocate) {
  EXPECT_EQ(make({.initial_bytes = 1024, .overallocation = 1, .learning = none}, "a")
                .stats()
                .reserved_bytes,
            2048);
  EXPECT_THAT(run(make({.overallocation = 1}), {0, 800}), ElementsAre(0, 1600));
}

TEST_F(Policies, LearnOverTimeOnlyWhenAsked) {
  const Workspace workspace = make({.overallocation = 1, .learning = over_time});
  EXPECT_THAT(run(workspace, multiples(80, 10)), Each(0));
  workspace.resize();
  EXPECT_EQ(workspace.stats().capacity_bytes, 1600);
}

TEST_F(Policies, RaiseToTheMinimum) {
  const Workspace workspace = make({.min_bytes = 10 * mebibyte, .overallocation = 1});
  for (const std::size_t capacity : {0, 10'485'760}) {
    const WorkspaceScope scope = workspace.open();
    scope.allocate(800);
    EXPECT_EQ(workspace.stats().capacity_bytes, capacity);
  }
}

TEST_F(Policies, LearnNothingWhileDisabled) {
  const Workspace workspace = make({.allocation = strict});
  for (int cycle = 0; cycle < 2; ++cycle) {
    const WorkspaceScope scope = workspace.open();
    for (const bool enabled : {true, false, true}) {
      workspace.set_enabled(enabled);
      scope.allocate(800);
    }
    workspace.set_enabled(false);
    EXPECT_EQ(workspace.stats().used_bytes, cycle * 1600);
  }
  EXPECT_EQ(workspace.stats().capacity_bytes, 1600);
  EXPECT_EQ(workspace.stats().used_bytes, 0);
  EXPECT_EQ(allocator.stats().live_bytes, 1792);
}

TEST_F(Policies, FailAndCarryOn) {
  const Workspace workspace =
      make({.initial_bytes = mebibyte, .allocation = strict, .spill = fail});
  const WorkspaceScope scope = workspace.open();
  scope.allocate(40);
  for (const std::size_t bytes : {80'000'000UL, SIZE_MAX}) {
    EXPECT_THAT(message_of<OutOfMemory>([&] { scope.allocate(bytes); }),
                AllOf(HasSubstr("workspace \"w\" is full"), HasSubstr("40 B of 1.0 MiB used")));
  }
  EXPECT_EQ(workspace.stats().used_bytes, 40);
  scope.allocate(40);
  EXPECT_EQ(workspace.stats().used_bytes, 80);
  scope.allocate(mebibyte - 80);
  EXPECT_THROW(scope.allocate(1), OutOfMemory);
}

TEST_F(Policies, ReallocateOrKeepSpilling) {
  Config config{
      .allocation = strict, .learning = over_time, .learning_cycles = 3, .spill = reallocate};
  EXPECT_THAT(run(make(config), multiples(400, 10)),
              ElementsAre(0, 0, 1200, 1600, 2000, 2400, 2800, 3200, 3600, 4000));
  config.spill = external;
  const Workspace fixed = make(config, "fixed");
  run(fixed, multiples(400, 9));
  fixed.resize();
  EXPECT_EQ(fixed.stats().capacity_bytes, 1200);
  EXPECT_EQ(fixed.stats().peak_cycle_bytes, 3600);
}

TEST_F(Policies, NestAndBorrow) {
  const Config config{.initial_bytes = 81'920, .overallocation = 0.1, .learning = none};
  const Workspace first = make(config, "1");
  const Workspace second = make(config, "2");
  {
    const WorkspaceScope outer = first.open();
    spaces.allocate(DType::f32, {5});
    const WorkspaceScope inner = second.open();
    spaces.allocate(DType::f32, {5});
    const WorkspaceScope borrowed = first.borrow();
    spaces.allocate(DType::f32, {5});
    EXPECT_EQ(first.stats().used_bytes, 48);
    EXPECT_EQ(second.stats().used_bytes, 24);
  }
  const WorkspaceScope outer = first.open();
  outer.allocate(400);
  first.open().allocate(400);
  EXPECT_EQ(first.stats().used_bytes, 800);
  outer.allocate(400);
  EXPECT_EQ(first.stats().used_bytes, 1200);
}

TEST_F(Policies, SpillOrBypassEverythingForDebugging) {
  const Workspace workspace =
      make({.initial_bytes = 10 * mebibyte, .allocation = strict, .spill = fail});
  spaces.set_debug(WorkspaceDebug::spill);
  WorkspaceScope scope = workspace.open();
  EXPECT_EQ(Workspaces::workspace_of(scope.allocate(DType::f64, {100})), workspace.name());
  EXPECT_EQ(workspace.stats().used_bytes, 0);
  EXPECT_EQ(workspace.stats().spilled_bytes, 800);
  scope.close();
  EXPECT_THAT(run(make({}, "learner"), {800}), ElementsAre(0));

  spaces.set_debug(WorkspaceDebug::bypass);
  const Array survivor = workspace.open().allocate(DType::f32, {1}, {.zeroed = true});
  EXPECT_THAT(read(survivor), ElementsAre(0));
}

TEST_F(Policies, OverallocateOnEveryGrowthUpToTheMaximum) {
  EXPECT_THAT(run(make({.max_bytes = 5000, .overallocation = 1, .spill = reallocate}),
                  {400, 1000, 1600, 9000}),
              ElementsAre(800, 2000, 2000, 5000));
}

TEST_F(Policies, FreeSpillsAtCloseAndNeverShrink) {
  const Workspace workspace = make({.initial_bytes = 256, .allocation = strict, .learning = none});
  run(workspace, {4000});
  workspace.resize();
  EXPECT_EQ(workspace.stats().capacity_bytes, 256);
  EXPECT_EQ(workspace.stats().last_cycle_bytes, 4000);
  EXPECT_EQ(allocator.stats().live_bytes, 256);
}

TEST_F(Policies, KeepACircularAllocationForItsCyclesAndNoLonger) {
  const Workspace ring =
      make({.spill = reallocate, .reset = Config::Reset::circular, .cycles_alive = 3});
  std::vector<Array> batches;
  for (int cycle = 0; cycle < 12; ++cycle) {
    const WorkspaceScope scope = ring.open();
    batches.push_back(scope.allocate(DType::f32, {cycle == 5 ? 9000 : 100}));
    memory.fill(batches.back(), cycle);
    memory.purge();
    for (int earlier = 0; earlier <= cycle; ++earlier) {
      ASSERT_EQ(batches[earlier].valid(), earlier > cycle - 3);
      if (batches[earlier].valid()) EXPECT_THAT(read(batches[earlier]), Each(earlier));
    }
  }
  const std::uint64_t before = requests();
  run(ring, {400, 36'000, 400, 400});
  EXPECT_EQ(requests(), before);
  EXPECT_THAT(message_of([&] { batches[0].data(); }), HasSubstr("from cycle 1 of workspace \"w\""));

  const Workspace small =
      make({.initial_bytes = 64, .spill = fail, .reset = Config::Reset::circular}, "s");
  EXPECT_THROW(run(small, {1000}), OutOfMemory);
}

TEST_F(Policies, MirrorInPinnedMemory) {
  if (device.is_host()) GTEST_SKIP() << "only a GPU's workspace has a mirror";
  const Workspace both = make({.allocation = strict});
  for (int cycle = 0; cycle < 2; ++cycle) {
    const WorkspaceScope scope = both.open();
    const Array staged = scope.allocate(DType::f32, {10}, {.kind = MemoryKind::host});
    const Array values = scope.allocate(DType::f32, {20});
    std::ranges::fill(staged.mutable_values<float>(), cycle);
    memory.copy(values.slice(0, 0, 10), staged);
    EXPECT_THAT(read(values.slice(0, 0, 10)), Each(cycle));
  }
  EXPECT_EQ(both.stats().capacity_bytes, 80);
  EXPECT_EQ(both.stats(MemoryKind::pinned).capacity_bytes, 40);

  const std::uint64_t before = requests();
  const Workspace pinned =
      make({.initial_bytes = 999, .mirroring = Config::Mirroring::host_only}, "p");
  EXPECT_TRUE(pinned.open().allocate(DType::u8, {1}).device().is_host());
  EXPECT_EQ(requests(), before);
}

TEST_F(Policies, LieInAFileThatKeepsItsContents) {
  const SharedFolder folder;
  Config config{
      .initial_bytes = 4096, .mirroring = Config::Mirroring::host_only, .file = folder / "w"};
  {
    const WorkspaceScope scope = make(config).open();
    memory.fill(scope.allocate(DType::f32, {1024}), 3);
  }
  EXPECT_THAT(message_of([&] { make(config, "rival"); }),
              HasSubstr("another workspace is using it"));
  spaces.destroy("w");

  for (const std::size_t bytes : {16, 0, 8192}) {
    config.initial_bytes = bytes;
    WorkspaceScope scope = make(config).open();
    EXPECT_THAT(read(scope.allocate(DType::f32, {bytes == 16 ? 4 : 1024})), Each(3));
    EXPECT_EQ(std::filesystem::file_size(config.file), std::max(bytes, 4096UL));
    scope.close();
    spaces.destroy_all();
  }
  config.file = folder / "";
  EXPECT_EQ(make(config).stats().capacity_bytes, 8192);
  EXPECT_THAT(folder.names(), ElementsAre("w"));
  config.file = folder / "absent/w";
  EXPECT_THAT(message_of([&] { make(config, "x"); }),
              AllOf(HasSubstr("absent/w"), HasSubstr("No such file")));
}

TEST_F(Policies, NameTheFieldThatMakesNoSense) {
  const std::vector<std::pair<Config, std::string>> cases{
      {{.alignment = 48}, "alignment 48"},
      {{.alignment = 512}, "alignment 512"},
      {{.overallocation = -1}, "overallocation -1"},
      {{.cycles_alive = 0}, "cycles_alive 0"},
      {{.min_bytes = 2, .max_bytes = 1}, "min_bytes 2"},
      {{.initial_bytes = SIZE_MAX}, "initial_bytes"},
      {{.learning = none, .spill = reallocate}, "spill is reallocate"}};
  for (const auto& bad : cases) {
    EXPECT_THAT(message_of([&] { spaces.get("w", bad.first); }),
                ::testing::StartsWith("workspace \"w\": " + bad.second));
  }
  EXPECT_THAT(spaces.list(), IsEmpty());
}

}  // namespace
}  // namespace repliq::test
