// Each wait and each hold in the calls of MemoryManager and of workspaces.

#include "gpu/strict.hpp"

namespace repliq::test {
namespace {

using StrictMemory = Strict;

TEST_F(StrictMemory, AWriteOnAnotherStreamFollowsTheTargetsOwn) {
  const Bytes values(size, 2);
  const Array source = ready();
  memory.copy(busy(), source, side.get());
  memory.copy(busy(), Array::borrow(values), side.get());
  memory.convert(busy(DType::i8), source, side.get());
  memory.fill(busy(), 2, side.get());
  WorkingCopy(context, {{"w", busy()}}).zero(side.get());
}

TEST_F(StrictMemory, AChecksumIsOfTheValuesAtItsPlaceInTheStreamAndTheHostDoesNotWait) {
  const Array whole = ready();
  const std::vector<Array> arrays{whole, whole.slice(0, 1, 100)};
  const auto host_waits = [] {
    return sim::calls("cudaEventSynchronize") + sim::calls("cudaStreamSynchronize");
  };
  side.fill(whole, 7);
  const auto of_sevens = memory.checksums(arrays, side.get()).get();
  const std::uint64_t waits = host_waits();
  const auto pending = memory.checksums(arrays, side.get());
  EXPECT_EQ(host_waits(), waits);
  side.fill(whole, 8);
  EXPECT_NE(memory.checksums(arrays, side.get()).get(), of_sevens);
  EXPECT_EQ(pending.get(), of_sevens);
}

TEST_F(StrictMemory, WhatAnotherStreamUsesIsHeldForIt) {
  const Array kept = ready();
  const std::vector<std::function<void(const Array&)>> uses{
      [&](const Array& array) { memory.copy(array, kept, side.get()); },
      [&](const Array& array) { memory.copy(kept, array, side.get()); },
      [&](const Array& array) {
        memory.checksums({&array, 1}, side.get());
      },
      [&](const Array& array) { memory.convert(array, ready(DType::i8), side.get()); },
      [&](const Array& array) { memory.convert(ready(DType::i8), array, side.get()); },
      [&](const Array& array) { memory.fill(array, 1, side.get()); },
      [&](const Array& array) {
        WorkingCopy(context, {{"w", array}}).zero(side.get());
      },
      [&](const Array& array) {
        peek(array, side);
        memory.record_use(array, side.get());
        for (int use = 0; use < 20; ++use) memory.record_use(array, home.get());
      }};
  for (const auto& use : uses) {
    use(ready());
    free_what_can_be();
  }
}

TEST_F(StrictMemory, EachOperandOfAConversionIsHeld) {
  const Array kept = ready(DType::i8);
  memory.convert(ready(), kept, side.get());
  free_what_can_be();
  memory.convert(kept, ready(), side.get());
  free_what_can_be();
}

TEST_F(StrictMemory, CopiesToAndFromTheHostAreOverOnReturn) {
  const Bytes values = pattern(7 * mebibyte, 1);
  const Array large = ready(DType::u8, std::ssize(values));
  memory.copy(large, Array::borrow(values));
  peek(large, side);
  EXPECT_TRUE(read_back(context, large) == values);

  const Array pinned = memory.allocate(DType::u8, {size}, {}, {}, {.kind = MemoryKind::pinned});
  memory.copy(pinned, busy(), home.get());
  EXPECT_EQ(pinned.values<std::uint8_t>().back(), 1);
  EXPECT_THAT(read_back(context, busy(), home.get()), Each(1));

  const Array strided = ready().slice(0, 0, size, 2);
  memory.copy(strided, Array::borrow(values).slice(0, 0, size / 2), home.get());
  peek(strided, side);
  side.finish();
}

TEST_F(StrictMemory, ACopyThatFailsHalfwayFreesNothingInUse) {
  const Bytes values(5 * mebibyte);
  const Array kept = ready(DType::u8, std::ssize(values));
  fail_each_call({"cudaMemcpyAsync", "cudaEventSynchronize"}, [&] {
    const Array target = ready(DType::u8, std::ssize(values));
    start_failing();
    memory.copy(target, Array::borrow(values));
  });
  fail_each_call({"cudaEventSynchronize"}, [&] {
    start_failing();
    read_back(context, kept);
  });
}

TEST_F(StrictMemory, PinnedMemoryIsHeldForItsStream) {
  const Array target = ready();
  const auto upload = [&](const Array& pinned) {
    EXPECT_CUDA(
        cudaMemcpyAsync(target.mutable_data(), pinned.data(), size, cudaMemcpyDefault, side.get()));
  };
  upload(memory.allocate(DType::u8, {size}, device, side.get(), {.kind = MemoryKind::pinned}));
  free_what_can_be();
  upload(context.workspaces()
             .open("spills", {}, side.get())
             .allocate(DType::u8, {size}, {.kind = MemoryKind::pinned}));
  free_what_can_be();
  side.finish();
}

TEST_F(StrictMemory, ATableOfOffsetsIsReadyAndHeldForItsStream) {
  const Array matrix = ready().reshape({size / 2, 2});
  peek(memory.sub_tensors(matrix, {1}, side.get()).device_offsets, side);
  free_what_can_be();
  fail_each_call({"cudaEventSynchronize"}, [&] {
    start_failing();
    memory.sub_tensors(matrix, {1});
  });
}

TEST_F(StrictMemory, AWorkspaceHoldsItsBufferAndItsSpillsForEveryUse) {
  Workspaces& spaces = context.workspaces();
  for (const std::size_t initial_bytes : {0L, size}) {
    for (const MemoryKind kind : {MemoryKind::device, MemoryKind::pinned}) {
      const Array target = ready();
      for (const UserStream* user : {&home, &side}) {
        {
          const WorkspaceScope cycle = spaces.open(std::to_string(initial_bytes),
                                                   {.initial_bytes = initial_bytes}, home.get());
          const Array array = cycle.allocate(DType::u8, {size}, {.kind = kind});
          EXPECT_CUDA(cudaMemcpyAsync(target.mutable_data(), array.data(), size, cudaMemcpyDefault,
                                      user->get()));
          if (user == &side) memory.record_use(array, side.get());
        }
        spaces.destroy_all();
        free_what_can_be();
        EXPECT_CUDA(cudaStreamSynchronize(user->get()));
      }
    }
  }
}

TEST_F(StrictMemory, AMoveFollowsItsSourcesStream) {
  Workspaces& spaces = context.workspaces();
  for (const auto& [where, stream] : {std::pair(device, &side), {other_device, &on_other_device}}) {
    const WorkspaceScope outer = spaces.open("outer", {}, home.get());
    const Array array = outer.allocate(DType::u8, {size});
    home.fill(array, 3);
    const DeviceScope there(context, where);
    const WorkspaceScope inner = spaces.open("inner", {}, stream->get());
    EXPECT_THAT(read_back(context, spaces.migrate(array), stream->get()), Each(3));
  }
}

}  // namespace
}  // namespace repliq::test
