// What a store holds follows its size, whatever the order in which its arrays come and go.

#include "support/job.hpp"

namespace repliq::test {
namespace {

class Holdings : public JobTest {
 protected:
  void publish(Store& target, const std::vector<NamedArray>& arrays, bool by_commit) const {
    if (!by_commit) {
      target.broadcast(arrays, 0);
      return;
    }
    if (context.rank() == 0) {
      Transaction change = target.begin();
      for (const auto& [name, value] : arrays) change.set(name, value);
      change.commit();
    }
    target.sync();
  }
};

TEST_F(Holdings, StayNearAnArrayThatGrowsWhileSmallOnesPileUp) {
  const Bytes table(6 * mebibyte);
  for (const Sync mode : {Sync::immediate, Sync::lazy}) {
    Store growing(context, "growing", {.mode = mode});
    for (int step = 0; step < 40; ++step) {
      const Array all = Array::borrow(table);
      publish(growing,
              {{"table", all.slice(0, 0, 2 * mebibyte + 100 * kibibyte * step)},
               {"loss." + std::to_string(step), all.slice(0, 1, step % 2 == 0 ? 5 : 40'000)}},
              step / 2 % 2 == 0);
      growing.sync({"table", "loss." + std::to_string(step)});
    }
    // Up to three versions of the table are alive at once. All forty take 160 MiB.
    EXPECT_LT(replica_stats(context).reserved_bytes, 56 * mebibyte);
  }
}

TEST_F(Holdings, DoNotGrowWithEachReclaim) {
  const Bytes values(30'000);
  for (int step = 0; step < 40; ++step) {
    store.broadcast({{std::to_string(step), Array::borrow(values)}}, 0);
    context.memory().reclaim();
  }
  EXPECT_LT(replica_stats(context).reserved_bytes, 12 * mebibyte);
}

TEST_F(Holdings, ShrinkWithTheirArrays) {
  const Bytes values(50 * mebibyte);
  const Array all = Array::borrow(values);
  std::vector<NamedArray> arrays{{"table", all}};
  for (int i = 0; i < 400; ++i) arrays.push_back({std::to_string(i), all.slice(0, 0, 30'000)});
  store.broadcast(arrays, 0);
  // One small array in each pack stays as it is.
  std::vector<NamedArray> tiny;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (i % 17 != 1) tiny.push_back({arrays[i].name, all.slice(0, 0, 4)});
  }
  store.broadcast(tiny, 0);
  const bool on_host = last_device().is_host();
  for (int step = 0; step < (on_host ? 100 : 20); ++step) store.broadcast({tiny[0]}, 0);
  EXPECT_LT(replica_stats(context).live_bytes, 2 * mebibyte);
  if (on_host) EXPECT_LT(replica_stats(context).reserved_bytes, 20 * mebibyte);
}

TEST_F(Holdings, DoNotKeepAWholePackForEachSmallArrayThatSurvives) {
  const Bytes values = pattern(600 * kibibyte, 1);
  const Array all = Array::borrow(values);
  const auto loss_of = [&](int step) { return all.slice(0, step, step + 4); };
  const Array tied = context.memory().clone(loss_of(99), last_device());
  WorkingCopy twins(context, {{"embedding", tied}, {"head", tied}});
  std::vector<NamedArray> arrays;
  arrays.reserve(20);
  for (int i = 0; i < 20; ++i)
    arrays.push_back({"bias." + std::to_string(i), all.slice(0, i, i + 25'000)});
  if (is_writer()) {
    Transaction change = store.begin();
    change.set(twins);
    change.set(WorkingCopy(
        context, {{arrays[0].name, context.memory().clone(arrays[0].value, last_device())}}));
    change.commit();
  }
  store.sync();
  twins.pull(store);
  const void* first_address = store.get("head").data();
  context.memory().copy(tied, loss_of(98));

  arrays.emplace_back();
  for (int step = 0; step < 50; ++step) {
    arrays.back() = {"loss." + std::to_string(step), loss_of(step)};
    publish(store, arrays, step % 2 == 0);
  }
  EXPECT_LT(replica_stats(context).live_bytes, 12 * mebibyte);  // Of 25 MiB written.
  for (int step = 0; step < 50; ++step)
    EXPECT_TRUE(holds("loss." + std::to_string(step), loss_of(step)));

  // An array that has only been moved is still tied, and has not changed.
  EXPECT_NE(store.get("head").data(), first_address);
  EXPECT_EQ(store.get("head").data(), store.get("embedding").data());
  EXPECT_TRUE(holds("head", loss_of(99)));
  twins.pull(store, {}, {.everything = false});
  EXPECT_EQ(read_back(context, tied), read_back(context, loss_of(98)));
}

}  // namespace
}  // namespace repliq::test
