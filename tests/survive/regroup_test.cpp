#include <cstdlib>
#include <optional>
#include <thread>

#include "support/job.hpp"

namespace repliq::test {
namespace {

using Ranks = std::vector<int>;

/// Each process of MPI's world is a rank of a job over TCP, which it may leave and join again.
class Regroup : public ::testing::TestWithParam<Sync> {
 protected:
  void SetUp() override {
    NEEDS_RANKS(3);
    // NOLINTBEGIN(concurrency-mt-unsafe)
    setenv("OMPI_MCA_orte_enable_recovery", "1", 1);  // No process dies, so mpirun does no harm.
    setenv("LOCAL_RANK", std::to_string(world_rank()).c_str(), 1);
    setenv("LOCAL_WORLD_SIZE", std::to_string(world_size()).c_str(), 1);
    // NOLINTEND(concurrency-mt-unsafe)
    start();
  }
  void TearDown() override {
    stop();
    barrier();
  }

  void start() {
    context.emplace(Options{.deltas = Deltas::off, .survive = true});
    store.emplace(*context, "test", StoreOptions{GetParam()});
  }
  void stop() {
    store.reset();
    context.reset();
  }

  /// Every process calls this. That one leaves, and the others get their error and regroup.
  Regrouping lose(int process) {
    const auto rank =
        static_cast<int>(sum_over_ranks(world_rank() == process ? context->rank() : 0));
    if (world_rank() == process) {
      context->fail("on purpose");
      stop();
    }
    if (!context) return {};
    const FatalError error = thrown_by<FatalError>([&] { store->sync(); });
    EXPECT_EQ(error.code(), ErrorCode::rank_lost) << error.what();
    EXPECT_EQ(error.ranks(), Ranks{rank});
    return context->regroup();
  }

  /// Every process calls this. The one that has left comes back, with other values in its store.
  Regrouping take_in() {
    barrier();
    if (!context) {
      start();
      EXPECT_TRUE(context->is_newcomer());
      for (int version = 0; version < 9; ++version) store->set("large", Array::borrow(small));
    }
    while (!context->should_regroup()) context->commit_step();
    return context->regroup();
  }

  void broadcast(const std::string& name, const Bytes& values, int root) {
    store->broadcast({{name, Array::borrow(values)}}, root);
  }
  bool has(std::string_view name, const Bytes& values) {
    return holds(*context, *store, name, values);
  }
  bool is_lazy() const { return GetParam() == Sync::lazy; }

  const Bytes large = pattern(3 * mebibyte, 1);
  const Bytes other = pattern(mebibyte, 3);
  const Bytes small = pattern(100, 2);
  std::optional<Context> context;
  std::optional<Store> store;
};

TEST_P(Regroup, AStepThatOneRankAbortsFailsOnAllAndLosesNone) {
  broadcast("small", small, 0);
  barrier();
  if (world_rank() == 1) context->abort_step();
  const FatalError error = thrown_by<FatalError>([&] { context->commit_step(); });
  EXPECT_EQ(error.code(), ErrorCode::rank_lost) << error.what();
  EXPECT_THAT(error.ranks(), IsEmpty());
  EXPECT_THAT(context->regroup().newcomers, IsEmpty());
  EXPECT_EQ(context->rank(), world_rank());
  context->commit_step();
  EXPECT_TRUE(has("small", small));
}

TEST_P(Regroup, AContextThatClosesBeforeTheOthersHaveLeftItsGroupIsFreedLater) {
  const auto own_arenas = [] {
    return std::ranges::count_if(
        std::filesystem::directory_iterator("/proc/self/fd"), [](auto& fd) {
          std::error_code has_closed;
          return read_symlink(fd, has_closed).string().starts_with("/memfd:repliq");
        });
  };
  stop();
  barrier();
  ASSERT_TRUE(eventually([&] { return own_arenas() == 0; }));
  start();
  std::optional<WorkingCopy> copy(std::in_place, *context, context->device(0),
                                  std::vector<ArrayInfo>{{"x", DType::f32, {100'000}}});
  barrier();
  if (world_rank() == 0) context->fail("on purpose");
  thrown_by<FatalError>([&] { average({Contribution{*copy}}); });
  thrown_by<FatalError>([&] { store->sync(); });
  if (world_rank() == 1) {
    context->fail("on purpose");
    copy.reset();
    stop();
    // The others may still write its memory.
    EXPECT_GT(own_arenas(), 0);
  }
  barrier();
  copy.reset();
  stop();
  EXPECT_TRUE(eventually([&] { return own_arenas() == 0; }));
}

TEST_P(Regroup, AStoreOutlivesItsWriterAndTakesInANewcomer) {
  const Bytes empty;
  store->broadcast({{"large", Array::borrow(large)},
                    {"small", Array::borrow(small)},
                    {"empty", Array::borrow(empty)}},
                   0);
  store->sync({"large", "small"});
  const Array before = store->get("large");

  const Regrouping report = lose(0);
  if (context) {
    EXPECT_EQ(context->rank(), world_rank() - 1);
    EXPECT_EQ(store->writer(), 0);
    ASSERT_EQ(report.stores.size(), 1);
    EXPECT_TRUE(report.stores[0].writer_was_lost);
    EXPECT_EQ(report.stores[0].restored_version, 1);
    EXPECT_EQ(store->get("large").data(), before.data());
  }
  EXPECT_EQ(take_in().newcomers, Ranks{last_rank()});
  EXPECT_EQ(context->rank(), (world_rank() + world_size() - 1) % world_size());
  EXPECT_TRUE(has("large", large));
  EXPECT_TRUE(has("small", small));
  EXPECT_EQ(store->get("empty").bytes(), 0);
  EXPECT_THAT(store->verify().mismatches, IsEmpty());

  if (context->rank() == 0) store->rename("large", "renamed");
  broadcast("small", large, 2);
  EXPECT_TRUE(has("renamed", large));
  EXPECT_TRUE(has("small", large));
  EXPECT_THAT(store->verify().mismatches, IsEmpty());
}

TEST_P(Regroup, WorkingCopiesOutliveAveragesThatFailAndNothingPilesUp) {
  std::optional<WorkingCopy> copy;
  const Shape shape{100'000};
  for (int round = 0; round < 2 * world_size(); ++round) {
    if (!copy)
      copy.emplace(*context, context->device(0), std::vector<ArrayInfo>{{"x", DType::f32, shape}});
    const auto step = [&] {
      copy->zero();
      const Floats own(shape[0], static_cast<float>(6 * context->rank()));
      context->memory().copy((*copy)["x"], Array::borrow(own));
      const Contribution part{*copy};
      start_average({part}).wait();
      context->commit_step();
      EXPECT_THAT(read_back<float>(*context, (*copy)["x"]),
                  Each(::testing::FloatEq(3.0F * static_cast<float>(context->ranks() - 1))));
    };
    step();
    barrier();
    if (world_rank() == round % world_size()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      context->fail("on purpose");
      copy.reset();
      stop();
    } else {
      EXPECT_EQ(thrown_by<FatalError>(step).code(), ErrorCode::rank_lost);
      context->regroup();
      step();
    }
    take_in();
  }
  copy.reset();
  context->regroup();
  EXPECT_LT(context->memory().stats(context->device(0)).live_bytes +
                context->memory().host_replica_stats().live_bytes,
            100 * kibibyte);
}

TEST_P(Regroup, AMulticastThatLosesASourceSpoilsOnlyItsTargetUntilAnotherSucceeds) {
  if (is_lazy()) GTEST_SKIP() << "it needs no store";
  const bool is_target = world_rank() == last_rank();
  const MulticastRole role = is_target ? MulticastRole::target : MulticastRole::source;
  const Bytes values = pattern(40 * mebibyte, 5);
  const WorkingCopy copy(*context, context->device(0), {{"x", DType::u8, {std::ssize(values)}}});
  if (!is_target) context->memory().copy(copy["x"], Array::borrow(values));
  const FatalError error = thrown_by<FatalError>([&] {
    for (;;) {
      Multicast pending = start_multicast(copy, role);
      if (world_rank() == 0) context->fail("on purpose");
      pending.wait();
    }
  });
  if (world_rank() == 0) return;
  EXPECT_EQ(error.ranks(), Ranks{0});
  if (!is_target) EXPECT_TRUE(copy.valid());
  context->regroup();
  multicast(copy, role);
  EXPECT_TRUE(copy.valid());
  EXPECT_TRUE(read_back(*context, copy["x"]) == values);
}

TEST_P(Regroup, ANewcomerIsAnsweredWhileTheMembersGoOnWithoutIt) {
  EXPECT_THAT(message_of([&] { context->ask_members(""); }), HasSubstr("only a newcomer can"));
  lose(0);
  barrier();
  if (!context) {
    start();
    const std::vector<std::string> answers = context->ask_members("ranks?");
    EXPECT_EQ(answers.size(), world_size() - 1);
    EXPECT_THAT(answers, Each("ranks? " + std::to_string(world_size() - 1)));
  } else {
    while (context->questions().empty()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    context->all_gather("");
    context->commit_step();
    EXPECT_FALSE(context->should_regroup());
    EXPECT_THAT(context->regroup().newcomers, IsEmpty());
    const Question question = context->questions().at(0);
    context->answer(question, question.text + " " + std::to_string(context->ranks()));
  }
  EXPECT_EQ(take_in().newcomers, Ranks{last_rank()});
  EXPECT_THAT(context->questions(), IsEmpty());
}

TEST_P(Regroup, ARankThatEndsEarlyIsLostLikeAnyOther) {
  if (world_rank() == 1) return;
  EXPECT_EQ(thrown_by<FatalError>([&] { store->sync(); }).ranks(), Ranks{1});
  context->regroup();
  broadcast("small", small, 1);
  EXPECT_TRUE(has("small", small));
}

TEST_P(Regroup, AStoreThatARankHasDroppedGoesOnForTheOthers) {
  broadcast("large", large, 0);
  if (world_rank() == 1) store.reset();
  EXPECT_THAT(context->regroup().stores, IsEmpty());
  if (store) EXPECT_TRUE(has("large", large));
}

TEST_P(Regroup, ALazyStoreIsMadeWholeFromWhatTheRanksHoldBetweenThem) {
  if (!is_lazy()) GTEST_SKIP() << "every rank holds all of an immediate store";
  broadcast("a", large, 0);
  broadcast("b", other, 0);
  store->get(world_rank() == 1 ? "a" : "b");
  lose(0);
  if (!store) return;
  // The owner of "b" is not the writer, and must keep it for the snapshot all the same.
  const Snapshot pinned = store->snapshot();
  broadcast("b", small, 0);
  store->sync();
  EXPECT_EQ(read_back(*context, pinned.get("b")), other);
  EXPECT_TRUE(has("a", large));
}

TEST_P(Regroup, AVersionThatLeftWithItsOnlyHolderIsReportedAndTheLastWholeOneGoesOn) {
  if (!is_lazy()) GTEST_SKIP() << "every rank holds all of an immediate store";
  broadcast("a", large, 0);
  if (world_rank() == 2) store->get("a");
  barrier();
  broadcast("a", other, 0);
  broadcast("b", other, 0);
  const Regrouping report = lose(0);
  if (!store) return;
  ASSERT_EQ(report.stores.size(), 1);
  EXPECT_EQ(report.stores[0].newest_version, 3);
  EXPECT_EQ(report.stores[0].restored_version, 1);
  EXPECT_EQ(store->version(), 4);
  EXPECT_EQ(store->size(), 1);
  EXPECT_TRUE(has("a", large));
}

TEST_P(Regroup, WithNoWholeVersionOnlyTheLostArraysFail) {
  if (!is_lazy()) GTEST_SKIP() << "every rank holds all of an immediate store";
  const SharedFolder folder;
  store->broadcast({{"read", Array::borrow(large)}, {"unread", Array::borrow(other)}}, 0);
  store->get("read");
  const Regrouping report = lose(0);
  if (store) EXPECT_EQ(report.stores.at(0).restored_version, 0);
  EXPECT_THAT(take_in().stores, IsEmpty());
  EXPECT_TRUE(has("read", large));
  EXPECT_THAT(message_of([&] { store->get("unread"); }),
              HasSubstr(R"("unread" of store "test" was lost)"));
  EXPECT_THAT(message_of([&] { save(*store, folder / "torn"); }), HasSubstr("was lost"));
  broadcast("unread", small, 0);
  EXPECT_TRUE(has("unread", small));
}

TEST_P(Regroup, OneThatIsOutCanReadButNeitherCommitNorSaveOverACheckpoint) {
  const SharedFolder folder;
  broadcast("large", large, 0);
  store->sync({"large"});
  save_all(*store, folder / "model.safetensors");
  if (world_rank() != 0) {
    EXPECT_THROW(store->sync(), FatalError);
    context->regroup();
    save(*store, folder / "model.safetensors");
    return;
  }
  context->fail("on purpose");
  EXPECT_THAT(message_of<FatalError>([&] { store->set("small", Array::borrow(small)); }),
              HasSubstr("cannot commit"));
  EXPECT_THAT(message_of<FatalError>([&] { save(*store, folder / "model.safetensors"); }),
              HasSubstr("cannot save over"));
  save(*store, folder / "rescue.safetensors");
  EXPECT_TRUE(has("large", large));
}

TEST_P(Regroup, AWriterCommitsBetweenALossAndTheRegroup) {
  broadcast("a", large, 0);
  barrier();
  if (world_rank() == 1) return context->fail("on purpose");
  EXPECT_EQ(thrown_by<FatalError>([&] { context->commit_step(); }).code(), ErrorCode::rank_lost);
  if (world_rank() == 0) store->set("a", Array::borrow(other));
  EXPECT_THAT(context->regroup().stores, IsEmpty());
  EXPECT_TRUE(has("a", other));
  store->sync();
}

TEST_P(Regroup, FollowersCarryOn) {
  if (!is_lazy()) GTEST_SKIP() << "only a lazy store is served";
  broadcast("a", large, 0);
  std::optional<Follower> follower;
  if (world_rank() == 1) {
    follower = follow(store->serve("127.0.0.1:0"), {.devices = "host"});
    EXPECT_EQ(read_back(follower->context(), follower->get("a")), large);
  }
  lose(0);
  if (!store) return;
  broadcast("b", other, 1);
  while (follower && follower->size() < 2)
    follower->wait_for(follower->version() + 1, std::chrono::milliseconds(50));
  if (follower) EXPECT_EQ(read_back(follower->context(), follower->get("b")), other);
  store->sync();
}

// Ranks 2 and 3 share a node, so one of them borrows what the other is still receiving.
TEST_P(Regroup, TakesNothingFromAPushThatFailedHalfway) {
  if (is_lazy()) GTEST_SKIP() << "a lazy store does not push";
  const Bytes values = pattern(24 * mebibyte, 4);
  if (context->rank() == 0) store->set("w", Array::borrow(values));
  barrier();
  std::jthread saboteur([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (world_rank() == 1) context->fail("on purpose");
  });
  thrown_by<FatalError>([&] {
    for (;;) store->sync();
  });
  if (world_rank() == 1) return;
  saboteur.join();
  context->regroup();
  EXPECT_TRUE(has("w", values));
}

INSTANTIATE_TEST_SUITE_P(Modes, Regroup, ::testing::Values(Sync::immediate, Sync::lazy));

}  // namespace
}  // namespace repliq::test
