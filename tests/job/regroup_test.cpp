#include <algorithm>
#include <thread>

#include "api/access.hpp"
#include "api/context_state.hpp"
#include "replication/store_state.hpp"
#include "support/job.hpp"

namespace repliq::test {
namespace {

using Members = std::vector<int>;

/// Three processes, of which some form a group: over MPI or TCP, with an immediate or a lazy store.
class Regroup : public ::testing::TestWithParam<std::tuple<bool, Sync>> {
 protected:
  void SetUp() override { NEEDS_RANKS(3); }
  void TearDown() override { form({}); }

  /// Every process calls this. `members` are ranks of MPI's world, in the order of their new ranks.
  void form(const Members& members) {
    const auto place = std::ranges::find(members, world_rank());
    MPI_Comm communicator = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, place != members.end() ? 0 : MPI_UNDEFINED,
                   static_cast<int>(place - members.begin()), &communicator);
    if (communicator == MPI_COMM_NULL) {
      store.reset();
      return context.reset();
    }
    Options options{.deltas = Deltas::off};
    std::optional<MPI_Comm> over_mpi = communicator;
    if (std::get<bool>(GetParam())) {
      options.all_gather = [&](const std::string& own) { return gather(communicator, own); };
      over_mpi.reset();
    }
    if (context) {
      detail::Access::state(*context)->regroup(over_mpi, options);
    } else {
      over_mpi ? context.emplace(*over_mpi, options) : context.emplace(options);
    }
    MPI_Comm_free(&communicator);
  }

  /// The group's ranks carry the store on, or make it if they are new.
  void join(int writer) {
    if (store) {
      detail::Access::state(*store).join(detail::Access::state(*context)->replicator, writer);
    } else if (context) {
      store.emplace(*context, "test", StoreOptions{std::get<Sync>(GetParam()), writer});
    }
  }

  void broadcast(const std::string& name, const Bytes& values, int root) {
    store->broadcast({{name, Array::borrow(values)}}, root);
  }
  bool is_lazy() const { return std::get<Sync>(GetParam()) == Sync::lazy; }

  const Bytes large = pattern(3 * mebibyte, 1);
  const Bytes small = pattern(100, 2);
  const Bytes empty;
  std::optional<Context> context;
  std::optional<Store> store;

 private:
  static std::vector<std::string> gather(MPI_Comm communicator, const std::string& own) {
    constexpr int room = 1024;
    int ranks = 0;
    MPI_Comm_size(communicator, &ranks);
    std::string padded = detail::MessageWriter().put_text(own).take();
    padded.resize(room);
    std::string all(room * ranks, '\0');
    MPI_Allgather(padded.data(), room, MPI_CHAR, all.data(), room, MPI_CHAR, communicator);
    std::vector<std::string> parts;
    for (int rank = 0; rank < ranks; ++rank)
      parts.emplace_back(
          detail::MessageReader(std::string_view(all).substr(rank * room)).get_text());
    return parts;
  }
};

TEST_P(Regroup, AStoreOutlivesItsWriterAndTakesInANewcomer) {
  form({0, 1});
  join(0);
  Array before;
  if (store) {
    store->broadcast({{"large", Array::borrow(large)},
                      {"small", Array::borrow(small)},
                      {"empty", Array::borrow(empty)}},
                     0);
    store->sync({"large", "small"});
    before = store->get("large");
  }

  form({2, 1});
  join(1);
  if (!store) return;
  EXPECT_EQ(context->rank(), world_rank() == 1 ? 1 : 0);
  EXPECT_EQ(store->version(), 2);
  EXPECT_EQ(store->snapshot().is_resident("large", context->device(0)),
            !is_lazy() || world_rank() == 1);
  EXPECT_TRUE(holds(*context, *store, "large", large));
  EXPECT_TRUE(holds(*context, *store, "small", small));
  EXPECT_EQ(store->get("empty").bytes(), 0);
  if (world_rank() == 1) EXPECT_EQ(store->get("large").data(), before.data());
  EXPECT_THAT(store->verify().mismatches, IsEmpty());

  if (context->rank() == 1) store->rename("large", "renamed");
  broadcast("small", large, 0);
  EXPECT_TRUE(holds(*context, *store, "renamed", large));
  EXPECT_TRUE(holds(*context, *store, "small", large));
  EXPECT_EQ(store->size(), 3);
  EXPECT_THAT(store->verify().mismatches, IsEmpty());
}

TEST_P(Regroup, StoresAndWorkingCopiesOutliveAFailureAndAnyNumberOfGroups) {
  form({0, 1, 2});
  join(0);
  WorkingCopy copy(*context, context->device(0), {{"x", DType::f32, {1000}}});
  for (Members members{0, 1, 2}; std::ranges::next_permutation(members).found;) {
    const Bytes values = pattern(mebibyte, store->version());
    broadcast("last", values, 0);
    store->sync({"last"});
    barrier();
    if (members[0] == 1) {
      if (context->rank() == 2) context->fail("on purpose");
      EXPECT_THAT(message_of<FatalError>([&] { store->sync(); }), HasSubstr("on purpose"));
    }
    form(members);
    join(2);
    EXPECT_FALSE(context->failed());
    EXPECT_TRUE(holds(*context, *store, "last", values));

    const Floats own(1000, static_cast<float>(3 * context->rank()));
    context->memory().copy(copy["x"], Array::borrow(own));
    average({copy});
    EXPECT_THAT(read_back<float>(*context, copy["x"]), Each(3));
  }
}

TEST_P(Regroup, RefusesAWriterThatIsBehindAndCanTryAgain) {
  form({0});
  join(0);
  if (store) store->set("large", Array::borrow(large));
  form({0, 1, 2});
  EXPECT_THAT(message_of<AgreedError>([&] { join(1); }),
              HasSubstr("rank 1 cannot be the writer of store \"test\": it has version 0"));
  if (store) EXPECT_TRUE(holds(*context, *store, "large", large));
  join(0);
  EXPECT_TRUE(holds(*context, *store, "large", large));
}

TEST_P(Regroup, ALazyStoreIsMadeWholeFromWhatTheRanksHoldBetweenThem) {
  if (!is_lazy()) GTEST_SKIP() << "every rank holds all of an immediate store";
  form({0, 1, 2});
  join(0);
  const Bytes other = pattern(mebibyte, 3);
  broadcast("a", large, 0);
  broadcast("b", other, 0);
  store->get(world_rank() == 1 ? "a" : "b");
  barrier();
  form({1, 2});
  join(0);
  if (!store) return;
  // The owner of "b" is not the writer, and must keep it for the snapshot all the same.
  const Snapshot pinned = store->snapshot();
  broadcast("b", small, 0);
  store->sync();
  EXPECT_EQ(read_back(*context, pinned.get("b")), other);
  EXPECT_TRUE(holds(*context, *store, "a", large));
}

TEST_P(Regroup, NamesAnArrayThatLeftWithItsOnlyHolder) {
  if (!is_lazy()) GTEST_SKIP() << "every rank holds all of an immediate store";
  form({0, 1, 2});
  join(0);
  broadcast("unread", large, 0);
  form({1, 2});
  if (store)
    EXPECT_THAT(message_of<AgreedError>([&] { join(0); }),
                HasSubstr("\"unread\" of store \"test\" is lost"));
}

// Ranks 2 and 3 share a node, so one of them borrows what the other is still receiving.
TEST_P(Regroup, TakesNothingFromAPushThatFailedHalfway) {
  if (is_lazy()) GTEST_SKIP() << "a lazy store does not push";
  if (world_size() < 4) GTEST_SKIP() << "needs 2 hosts with 2 ranks each";
  form({0, 2, 3});
  join(0);
  const Bytes values = pattern(24 * mebibyte, 4);
  if (store) {
    if (context->rank() == 0) store->set("w", Array::borrow(values));
    detail::StoreState& state = detail::Access::state(*store);
    const detail::Publication stopped{
        .write = [](detail::Draft&) {},
        .progress =
            [&](std::size_t, std::size_t) {
              context->fail("on purpose");
              std::this_thread::sleep_for(std::chrono::milliseconds(100));
            }};
    thrown_by<FatalError>(
        [&] { state.run("a push", [&](detail::Call& call) { state.publish(call, stopped); }); });
  }
  form({0, 2, 3});
  join(0);
  if (store) EXPECT_TRUE(holds(*context, *store, "w", values));
}

INSTANTIATE_TEST_SUITE_P(EndpointsAndModes, Regroup,
                         ::testing::Combine(::testing::Bool(),
                                            ::testing::Values(Sync::immediate, Sync::lazy)));

}  // namespace
}  // namespace repliq::test
