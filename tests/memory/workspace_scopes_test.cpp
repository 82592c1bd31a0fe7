#include <optional>
#include <thread>

#include "memory/fixture.hpp"

namespace repliq::test {
namespace {

using ::testing::Optional;
using Scopes = MemoryTest;

const auto where = Workspaces::workspace_of;

TEST_F(Scopes, RefuseEveryUseOfAnArrayFromAClosedOrEarlierCycle) {
  Store store(context, "test");
  Array stale;
  {
    const WorkspaceScope scope = spaces.open("w");
    stale = scalar(1);
    store.broadcast({{"kept", stale}}, 0);
  }
  const Array other = scalar(0);
  const auto expect_refusals = [&](const std::string& cause) {
    const std::vector<std::function<void()>> uses{
        [&] { stale.reshape({1}).data(); }, [&] { memory.clone(stale, device); },
        [&] { memory.copy(stale, other); }, [&] { memory.fill(stale, 0); },
        [&] { spaces.detach(stale); },      [&] { spaces.leverage(stale); },
        [&] { spaces.migrate(stale); },     [&] { spaces.leverage_to("w", stale); },
        [&] { store.set("x", stale); },     [&] { store.broadcast({{"x", stale}}, 0); }};
    for (const auto& use : uses) {
      const Error error = thrown_by(use);
      EXPECT_EQ(error.code(), ErrorCode::expired);
      EXPECT_THAT(error.what(), HasSubstr("is from cycle 1 of workspace \"w\", which is " + cause));
    }
  };
  expect_refusals("closed");
  const WorkspaceScope again = spaces.open("w");
  scalar(2);
  expect_refusals("now in cycle 2");
  EXPECT_THAT(message_of([&] { store.set("x", stale); }), HasSubstr("array \"x\""));
  EXPECT_THAT(read(store.get("kept")), ElementsAre(1));
  EXPECT_EQ(where(store.get("kept")), std::nullopt);
}

TEST_F(Scopes, KeepAWorkspaceThatIsEnteredAgainInsideAnother) {
  const WorkspaceScope a = spaces.open("a", {.initial_bytes = 1024});
  const Array first = scalar(1);
  {
    const WorkspaceScope b = spaces.open("b");
    const WorkspaceScope again = spaces.open("a");
    EXPECT_EQ(where(spaces.leverage(scalar(2))), std::nullopt);  // Not "b", which ends sooner.
  }
  EXPECT_THAT(read(first), ElementsAre(1));
  EXPECT_TRUE(spaces.get("a").is_current());
}

TEST_F(Scopes, ScopeOutAndCloseInOrder) {
  WorkspaceScope outer = spaces.open("w");
  WorkspaceScope none = spaces.scope_out();
  const Array detached = scalar(1);
  EXPECT_FALSE(spaces.current().has_value());
  EXPECT_TRUE(spaces.any_open());
  EXPECT_THAT(message_of([&] { none.allocate(8); }), HasSubstr("needs a workspace"));
  EXPECT_THAT(message_of([&] { outer.close(); }), HasSubstr("one inside it is open"));
  none.close();
  EXPECT_EQ(spaces.current()->name(), "w");
  outer.close();
  outer.close();
  EXPECT_THAT(message_of([&] { outer.allocate(8); }), HasSubstr("has closed"));
  EXPECT_THAT(message_of([&] { std::ignore = spaces.get("w").borrow(); }),
              HasSubstr("\"w\": it is closed"));
  EXPECT_THAT(read(detached), ElementsAre(1));
}

TEST_F(Scopes, SurviveBeingDestroyedOutOfOrder) {
  std::optional<WorkspaceScope> outer(spaces.open("outer"));
  const Array early = scalar(1);
  const WorkspaceScope inner = spaces.open("inner");
  outer.reset();
  EXPECT_FALSE(early.valid());
  EXPECT_THAT(where(scalar(2)), Optional(std::string("inner")));
}

TEST_F(Scopes, MoveArraysAsEachCallSays) {
  const Array detached = counting({2, 3});
  EXPECT_EQ(spaces.migrate_or_detach(detached).data(), detached.data());
  const WorkspaceScope outer = spaces.open("outer");
  const Array in_outer = spaces.migrate(detached);
  EXPECT_EQ(where(spaces.leverage(in_outer)), std::nullopt);
  spaces.get("closed");
  std::vector<std::pair<Array, std::optional<std::string>>> moved;
  {
    const WorkspaceScope inner = spaces.open("inner");
    const Array view = spaces.migrate(in_outer).slice(1, 0, 3, 2);
    moved = {{spaces.detach(view), {}},
             {spaces.leverage(view), "outer"},
             {spaces.leverage_to("outer", view), "outer"},
             {spaces.leverage_or_detach("outer", view), "outer"},
             {spaces.leverage_or_detach("closed", view), {}},
             {spaces.leverage_or_detach("unknown", view), {}}};
    EXPECT_NE(spaces.migrate(view).data(), view.data());
    EXPECT_EQ(spaces.leverage(in_outer).data(), in_outer.data());
    EXPECT_EQ(spaces.leverage_to("inner", view).data(), view.data());
    EXPECT_EQ(spaces.leverage_to("outer", detached).data(), detached.data());
    EXPECT_EQ(spaces.detach(detached).data(), detached.data());
    EXPECT_EQ(thrown_by([&] { spaces.leverage_to("unknown", view); }).code(), ErrorCode::not_found);
    EXPECT_THAT(message_of([&] { spaces.leverage_to("closed", view); }), HasSubstr("it is closed"));
    const WorkspaceScope none = spaces.scope_out();
    EXPECT_EQ(spaces.migrate(view).data(), view.data());
    moved.emplace_back(spaces.migrate_or_detach(view), std::nullopt);
  }
  for (const auto& [array, place] : moved) {
    EXPECT_EQ(where(array), place);
    EXPECT_TRUE(array.contiguous());
    EXPECT_THAT(read(array), ElementsAre(0, 2, 3, 5));
  }
  const Array pinned = spaces.detach(scalar(4, {.kind = MemoryKind::pinned}));
  EXPECT_THAT(pinned.values<float>(), ElementsAre(4));
}

TEST_F(Scopes, StaySoundWhenMemoryRunsOut) {
  allocator.set_limits({.memory_limit = 8 * mebibyte});
  const WorkspaceConfig greedy{.overallocation = 9, .spill = WorkspaceConfig::Spill::reallocate};
  const auto too_much = [&] {
    const WorkspaceScope outer = spaces.open("outer", greedy);
    const WorkspaceScope inner = spaces.open("inner");
    outer.allocate(mebibyte);
    inner.allocate(DType::u8, {8 * mebibyte});
  };
  EXPECT_THROW(too_much(), OutOfMemory);
  EXPECT_FALSE(spaces.any_open());
  EXPECT_EQ(allocator.stats().live_bytes, 0);
  EXPECT_THROW(spaces.get("huge", {.initial_bytes = 9 * mebibyte}), OutOfMemory);
  EXPECT_FALSE(spaces.find("huge").has_value());

  // The buffer that it has learned does not fit, but its spills do.
  const Workspace outer = spaces.get("outer");
  EXPECT_NE(outer.open().allocate(mebibyte), nullptr);
  allocator.set_limits({});
  const WorkspaceScope scope = outer.open();
  scope.allocate(mebibyte);
  EXPECT_EQ(outer.stats().used_bytes, mebibyte);
}

TEST_F(Scopes, BelongToOneThreadAndDevice) {
  const Workspace mine = spaces.get("w", {.initial_bytes = 1024});
  const WorkspaceScope scope = mine.open();
  const std::size_t live = allocator.stats().live_bytes;
  Array theirs;
  std::jthread([&] {
    EXPECT_THAT(message_of([&] { scope.allocate(8); }), HasSubstr("belongs to another thread"));
    EXPECT_THAT(message_of([&] { std::ignore = mine.open(); }),
                HasSubstr("\"w\" belongs to another"));
    EXPECT_FALSE(spaces.find("w").has_value());
    theirs = spaces.open("w", {.reset = WorkspaceConfig::Reset::circular}).allocate(DType::u8, {9});
    EXPECT_TRUE(theirs.valid());
  }).join();
  EXPECT_FALSE(theirs.valid());
  EXPECT_EQ(allocator.stats().live_bytes, live);

  const Array here = counting({3});
  const DeviceScope elsewhere(context, context.devices().back());
  const WorkspaceScope namesake = spaces.open("w");
  const Array there = spaces.migrate(spaces.migrate(here));
  EXPECT_EQ(there.device(), context.devices().back());
  EXPECT_THAT(read(there), ElementsAre(0, 1, 2));
  EXPECT_EQ(spaces.list().size(), 2);
}

TEST_F(Scopes, AreFoundConfiguredAndDestroyedByName) {
  spaces.set_default_config({.initial_bytes = 1000, .overallocation = 1});
  const Workspace workspace = spaces.get("w");
  EXPECT_EQ(allocator.stats().live_bytes, 2048);
  EXPECT_THAT(message_of([&] { spaces.get("w", {}); }), HasSubstr("another configuration"));
  {
    const WorkspaceScope scope = workspace.open();
    EXPECT_THAT(message_of([&] { spaces.destroy("w"); }), HasSubstr("it is open"));
    EXPECT_THAT(message_of([&] { spaces.destroy_all(); }), HasSubstr("it is open"));
  }
  spaces.destroy("w");
  EXPECT_EQ(allocator.stats().live_bytes, 0);
  EXPECT_THAT(message_of([&] { std::ignore = workspace.open(); }), HasSubstr("has been destroyed"));
  EXPECT_EQ(spaces.get("w", {}).stats().capacity_bytes, 0);
}

TEST_F(Scopes, ConvertAnArrayFromAnotherPlace) {
  const WorkspaceScope scope = spaces.open("w");
  const Floats values{1, 2};
  EXPECT_THAT(read<int>(spaces.convert(Array::borrow(values), DType::i32)), ElementsAre(1, 2));
}

TEST_F(Scopes, WorkInAThreadsLastDestructors) {
  bool worked = false;
  std::jthread([&] {
    const auto use = [&](void* /*nothing*/) {
      const DeviceScope here(context, device);
      worked = spaces.open("late").allocate(8) != nullptr;
    };
    thread_local const std::shared_ptr<void> at_exit(nullptr, use);
    use(nullptr);
    worked = false;
  }).join();
  EXPECT_TRUE(worked);
}

TEST(LateScopes, AScopeMayOutliveItsContext) {
  std::optional<Context> context(std::in_place);
  WorkspaceScope scope = context->workspaces().open("w");
  context.reset();
  const Array array = scope.allocate(DType::f32, {4}, {.zeroed = true});
  scope.close();
  EXPECT_FALSE(array.valid());
}

}  // namespace
}  // namespace repliq::test
