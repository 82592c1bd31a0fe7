#include <thread>

#include "support/job.hpp"

namespace repliq::test {
namespace {

/// Each test is a sequence that goes wrong in ND4J's DeviceLocalNDArray.
class DeviceLocalArrays : public JobTest {
 protected:
  /// The writer updates from one of its devices, and all sync.
  void update(Device device, const Floats& values) {
    if (is_writer()) array.update(on(device, values));
    array.sync();
  }
  Floats read(Device device) { return read_back<float>(context, array.get(device)); }

  DeviceLocalArray array = store.array("w");
  const Device first = context.device(0);
  const Device second = last_device();
};

TEST_F(DeviceLocalArrays, AnUpdateOutranksAnUnreadBroadcast) {
  array.broadcast(on(first, Floats{1, 1}));
  EXPECT_THAT(read(second), Each(1));
  array.broadcast(on(first, Floats{2, 2}));
  update(first, {3, 3});
  EXPECT_TRUE(holds("w", Floats{3, 3}));
}

TEST_F(DeviceLocalArrays, UpdatesMayChangeShapeAndDType) {
  array.broadcast(on(first, Floats(4, 1)));
  EXPECT_EQ(read(second).size(), 4);
  update(first, Floats(8, 2));
  update(first, Floats(8, 3));
  EXPECT_TRUE(holds("w", Floats(8, 3)));
  const std::vector<double> wider{4};
  array.broadcast(Array::borrow(wider));
  EXPECT_TRUE(holds("w", wider));
}

TEST_F(DeviceLocalArrays, OwnTheirBytes) {
  Floats source{1, 2};
  const Floats other{9, 9};
  Array on_device = on(second, source);
  if (is_writer()) {
    Transaction change = store.begin();
    change.set("w", Array::borrow(source));
    change.set("v", on_device);
    source = other;
    context.memory().copy(on_device, Array::borrow(other));
    change.commit();
  }
  on_device = {};
  context.memory().purge();
  array.sync();
  EXPECT_TRUE(holds("w", Floats{1, 2}));
  EXPECT_TRUE(holds("v", Floats{1, 2}));

  Floats lent{5, 6};
  array.broadcast(Array::borrow(lent));
  update(first, {7, 8});
  EXPECT_THAT(lent, ElementsAre(5, 6));
}

TEST_F(DeviceLocalArrays, AReplicaOutlivesTheScopeOfItsFirstRead) {
  array.broadcast(on(first, Floats{1}));
  const void* address = nullptr;
  {
    const DeviceScope scope(context, second);
    address = array.get().data();
  }
  context.memory().purge();
  EXPECT_EQ(array.get(second).data(), address);
  EXPECT_THAT(read(second), ElementsAre(1));
}

TEST_F(DeviceLocalArrays, EachContextHasItsOwnCurrentDevice) {
  const Context other({.devices = "host:9"});
  const DeviceScope here(context, second);
  EXPECT_EQ(other.current_device(), other.device(0));
  const DeviceScope there(other, other.device(8));
  EXPECT_EQ(context.current_device(), second);
}

TEST_F(DeviceLocalArrays, TakeViewsOfAnyStride) {
  const Array whole = on(first, Floats{0, 1, 2, 3, 4, 5});
  array.broadcast(whole.slice(0, 1, 4));
  EXPECT_TRUE(holds("w", Floats{1, 2, 3}));
  array.broadcast(whole.slice(0, 1, 6, 2));
  EXPECT_TRUE(holds("w", Floats{1, 3, 5}));
}

TEST_F(DeviceLocalArrays, AnUpdateNeedsNoEarlierValueAndEveryGetSeesIt) {
  EXPECT_FALSE(array.has_value());
  EXPECT_EQ(thrown_by([&] { array.get(); }).code(), ErrorCode::not_found);
  update(second, {4});
  EXPECT_THAT(read_back<float>(context, array.get(first, Stream{})), ElementsAre(4));
  EXPECT_THAT(read_back<float>(context, array.get()), ElementsAre(4));
  EXPECT_THAT(read(second), ElementsAre(4));
}

TEST_F(DeviceLocalArrays, AnOldValueIsFreedAfterItsLastReader) {
  const Floats values(mebibyte / 4);
  array.broadcast(Array::borrow(values));
  Array held = array.get(second);
  if (is_writer()) store.erase("w");
  array.sync();
  EXPECT_GE(sum_over_ranks(replica_stats(context).live_bytes), mebibyte);
  held = {};
  EXPECT_EQ(sum_over_ranks(replica_stats(context).live_bytes), 0);
}

TEST_F(DeviceLocalArrays, TheLastOperationWins) {
  array.broadcast(on(first, Floats{1}));
  if (is_writer()) store.erase("w");
  array.sync();
  EXPECT_FALSE(array.has_value());
  update(first, {2});
  array.broadcast(on(first, Floats{3}));
  EXPECT_TRUE(holds("w", Floats{3}));
}

TEST_F(DeviceLocalArrays, ADeviceThatNeverReadCanBroadcastAndThenEdit) {
  array.broadcast(on(first, Floats{1}));
  array.broadcast(on(second, Floats{2}), last_rank());
  update(second, {3});
  EXPECT_TRUE(holds("w", Floats{3}));
}

TEST_F(DeviceLocalArrays, AFailedBroadcastLeavesNoDeviceChanged) {
  array.broadcast(on(first, Floats{1}));
  const Floats next{2};
  const Device unknown(DeviceKind::cuda, 63, 63);
  EXPECT_THAT(message_of<AgreedError>([&] {
                store.broadcast({{"w", on(second, next)},
                                 {"x", Array::borrow(next.data(), DType::f32, {1}, unknown)}},
                                last_rank());
              }),
              HasSubstr("device 63 (cuda:63) is not a device of this context"));
  EXPECT_TRUE(holds("w", Floats{1}));
  EXPECT_EQ(store.writer(), 0);
}

TEST_F(DeviceLocalArrays, CanHaveAStoreOfTheirOwn) {
  DeviceLocalArray own(context, "bias");
  const Floats values{1, 2, 3, 4};
  own.broadcast(context.rank() == last_rank() ? Array::borrow(values) : Array(), last_rank());
  EXPECT_TRUE(test::holds(context, own.store(), "bias", values));
  EXPECT_EQ(store.size(), 0);
}

using DeviceLocals = JobTest;

TEST_F(DeviceLocals, HaveOneSlotForEachDevice) {
  DeviceLocal<std::unique_ptr<int>> slots(context);
  EXPECT_EQ(slots.get(), nullptr);
  for (const Device device : context.devices()) {
    std::jthread([&] {
      const DeviceScope scope(context, device);
      slots.set(std::make_unique<int>(device.index()));
    }).join();
  }
  const auto held = slots.get();
  slots.clear();
  EXPECT_EQ(**held, 0);
  EXPECT_EQ(slots.get(context.device(0)), nullptr);
  for (const Device device : context.devices().subspan(1))
    EXPECT_EQ(**slots.get(device), device.index());
  EXPECT_THROW(slots.get(Device(DeviceKind::host, 64, 0)), Error);
}

}  // namespace
}  // namespace repliq::test
