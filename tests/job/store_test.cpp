#include <atomic>
#include <random>
#include <thread>

#include "support/job.hpp"

namespace repliq::test {
namespace {

using Stores = JobTest;

TEST_F(Stores, StartEmpty) {
  EXPECT_EQ(store.version(), 0);
  EXPECT_THAT(store.list(), IsEmpty());
  EXPECT_EQ(store.sync().version, 0);
  const Error error = thrown_by([&] { store.get("w\n"); });
  EXPECT_EQ(error.code(), ErrorCode::not_found);
  EXPECT_THAT(error.what(), HasSubstr(R"(no array "w\n")"));
}

TEST_F(Stores, ACommitReachesOtherRanksOnlyAtSync) {
  const Floats values{1, 2, 3};
  if (is_writer()) {
    EXPECT_EQ(store.set("w", Array::borrow(values)), 1);
    EXPECT_TRUE(holds("w", values));
  }
  barrier();
  EXPECT_EQ(store.contains("w"), is_writer());
  EXPECT_EQ(store.sync().version, 1);
  EXPECT_TRUE(holds("w", values));
  EXPECT_THAT(store.list(), ElementsAre(ArrayInfo{"w", DType::f32, {3}, 12}));
}

TEST_F(Stores, ATransactionAppliesItsChangesInOrder) {
  const Bytes small = pattern(10, 1);
  const Bytes large = pattern(100'000, 2);
  if (is_writer()) {
    Transaction change = store.begin();
    change.set("a", Array::borrow(small));
    change.set("a", Array::borrow(large));
    change.rename("a", "b");
    change.set("a", Array::borrow(large));
    change.set("a", Array::borrow(small));
    change.set("gone", Array::borrow(small));
    change.erase("gone");
    change.set_metadata("step", "7");
    EXPECT_EQ(store.size(), 0);
    EXPECT_EQ(change.commit(), 1);
    EXPECT_THAT(message_of([&] { change.commit(); }), HasSubstr("has ended"));
  }
  store.sync();
  EXPECT_EQ(store.size(), 2);
  EXPECT_TRUE(holds("a", small));
  EXPECT_TRUE(holds("b", large));
  EXPECT_EQ(store.snapshot().metadata(), (Metadata{{"step", "7"}}));
}

TEST_F(Stores, AFailedOrDroppedTransactionChangesNothing) {
  const Floats first{1};
  const Floats second{2};
  store.broadcast({{"a", Array::borrow(first)}, {"b", Array::borrow(first)}}, 0);
  if (is_writer()) {
    store.begin().set("a", Array::borrow(second));
    Transaction change = store.begin();
    change.set("a", Array::borrow(second));
    change.erase("missing");
    EXPECT_THAT(message_of([&] { change.commit(); }), HasSubstr("cannot erase \"missing\""));
    EXPECT_THAT(message_of([&] { store.rename("a", "b"); }), HasSubstr("that name is taken"));
    EXPECT_THAT(message_of([&] { store.set("a", {}); }),
                HasSubstr("no value was given for array \"a\""));
  }
  EXPECT_EQ(store.sync().version, 1);
  EXPECT_TRUE(holds("a", first));
}

TEST_F(Stores, OnlyTheWriterCommitsUntilItHandsOver) {
  NEEDS_RANKS(2);
  const Floats mine{static_cast<float>(context.rank())};
  std::optional<Transaction> late;
  if (is_writer()) {
    store.set("first", Array::borrow(mine));
    late = store.begin();
  } else {
    EXPECT_EQ(thrown_by([&] { store.begin(); }).code(), ErrorCode::not_writer);
  }
  store.hand_over(1);
  if (late) {
    EXPECT_THAT(message_of([&] { late->commit(); }), HasSubstr("its writer is rank 1"));
  }
  if (is_writer()) store.set("second", Array::borrow(mine));
  EXPECT_EQ(store.sync().version, 2);
  EXPECT_TRUE(holds("first", Floats{0}));
  EXPECT_TRUE(holds("second", Floats{1}));
}

TEST_F(Stores, SyncMovesOnlyWhatChangedAndARenameMovesNothing) {
  NEEDS_RANKS(2);
  const Bytes values = pattern(200'000, 1);
  const Array array = Array::borrow(values);
  store.broadcast({{"a", array}, {"b", array}, {"c", array}}, 0);
  if (is_writer()) {
    for (int i = 0; i < 3; ++i) store.set("a", array.slice(0, i, 50'000 + i));
    store.rename("b", "moved");
    store.rename("c", "b");
  }
  const SyncReport report = store.sync();
  EXPECT_EQ(report.version, 6);
  EXPECT_EQ(report.arrays, 3);
  EXPECT_EQ(report.bytes, 50'000);
  EXPECT_TRUE(holds("a", array.slice(0, 2, 50'002)));
  EXPECT_TRUE(holds("moved", values));
  EXPECT_FALSE(store.contains("c"));
  EXPECT_EQ(store.sync().arrays, 0);
}

TEST_F(Stores, WhatIsHeldDoesNotChange) {
  const Bytes first = pattern(300'000, 0);
  store.broadcast({{"w", Array::borrow(first)}}, 0);
  const Snapshot pinned = store.snapshot();
  const Array held = store.get("w", last_device()).slice(0, 0, 300'000);
  for (int round = 1; round <= 5; ++round) {
    const Bytes next = pattern(300'000, round);
    store.broadcast({{"w", Array::borrow(next)}}, 0);
  }
  EXPECT_EQ(pinned.version(), 1);
  EXPECT_TRUE(read_back(context, pinned.get("w")) == first);
  EXPECT_TRUE(read_back(context, held) == first);
  EXPECT_THAT(message_of([&] { held.mutable_data(); }), HasSubstr("read-only"));
}

TEST_F(Stores, ReadersOnEveryDeviceSeeWholeVersionsInOrder) {
  const auto publish = [&](int round) {
    const std::vector<int> values(20'000, round);
    store.broadcast({{"a", Array::borrow(values)}, {"b", Array::borrow(values).slice(0, 0, 10)}},
                    round % context.ranks());
  };
  publish(1);
  std::atomic<bool> stop = false;
  std::vector<std::jthread> readers;
  for (const Device device : context.devices()) {
    readers.emplace_back([&, device] {
      const DeviceScope scope(context, device);
      for (int newest = 0; !stop; std::this_thread::sleep_for(std::chrono::microseconds(300))) {
        const Snapshot snapshot = store.snapshot();
        const auto version = static_cast<int>(snapshot.version());
        EXPECT_GE(version, std::exchange(newest, version));
        EXPECT_EQ(snapshot.get("a").device(), device);
        EXPECT_TRUE(read_back<int>(context, snapshot.get("a")) ==
                    std::vector<int>(20'000, version));
        EXPECT_THAT(read_back<int>(context, snapshot.get("b")), Each(version));
      }
    });
  }
  for (int round = 2; round <= 20; ++round) publish(round);
  stop = true;
}

TEST_F(Stores, ThreadsOfTheWriterDoNotLoseEachOthersCommits) {
  if (is_writer()) {
    std::vector<std::jthread> threads;
    threads.reserve(3);
    for (int thread = 0; thread < 3; ++thread) {
      threads.emplace_back([&, thread] {
        for (int i = 0; i < 20; ++i) {
          store.set(std::to_string(20 * thread + i), Array::borrow(&i, DType::i32, {}));
        }
      });
    }
  }
  EXPECT_EQ(store.sync().version, 60);
  EXPECT_EQ(store.size(), 60);
}

TEST_F(Stores, FollowAPlainMapThroughRandomChanges) {
  std::mt19937 random(11);  // Every rank draws the same numbers.
  std::map<std::string, Bytes> model;
  for (int step = 0; step < 150; ++step) {
    const std::string name = std::to_string(random() % 8);
    const std::string other = std::to_string(random() % 8);
    const Bytes values = pattern(random() % (std::size_t{1} << (random() % 20)), step);
    const auto action = random() % 8;
    const Device device = context.devices()[random() % 60 % context.devices().size()];
    const int root = static_cast<int>(random() % context.ranks());
    if (action < 3) {
      if (is_writer()) store.set(name, action == 0 ? Array::borrow(values) : on(device, values));
      model[name] = values;
    } else if (action == 3 && model.erase(name) == 1) {
      if (is_writer()) store.erase(name);
    } else if (action <= 5 && model.contains(name) && !model.contains(other)) {
      if (is_writer()) store.rename(name, other);
      model[other] = model.extract(name).mapped();
    } else if (action >= 6) {
      if (action == 6) model[name] = values;
      action == 6 ? store.broadcast({{name, on(device, values)}}, root) : store.sync();
      EXPECT_EQ(store.size(), model.size()) << "step " << step;
      for (const auto& [key, expected] : model)
        EXPECT_TRUE(holds(key, expected)) << "step " << step;
    }
  }
}

}  // namespace
}  // namespace repliq::test
