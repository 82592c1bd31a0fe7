#include <nccl.h>

#include "gpu/streams.hpp"
#include "sim/control.hpp"

// The simulator is only worth having if it catches these.
namespace repliq::test {
namespace {

class Simulator : public GpuTest {
 protected:
  static std::vector<std::string> violations_of(const std::function<void()>& action) {
    sim::start_collecting_violations();
    action();
    sim::heal();
    return sim::stop_collecting_violations();
  }
};

TEST_F(Simulator, CatchesRepliqWithoutItsEventWaits) {
  if (!is_writer()) return;
  const Bytes values(size, 1);
  const auto commit = [&] { store.set("w", Array::borrow(values)); };
  const auto commit_without_waits = [&] {
    sim::ignore("cudaStreamWaitEvent");
    commit();
  };
  EXPECT_THAT(violations_of(commit), IsEmpty());
  EXPECT_THAT(violations_of(commit_without_waits),
              Contains("race: a peer copy is not ordered after a copy"));
}

TEST_F(Simulator, SeesNoCudaCallWhenAStreamReusesItsOwnMemory) {
  const Allocator allocator = context.memory().allocator(context.device(0));
  const UserStream own(context, context.device(0));
  for (cudaStream_t stream : {own.get(), cudaStream_t{}, cudaStreamPerThread}) {
    const Array weights = context.memory().allocate(DType::u8, {size}, context.device(0), stream);
    allocator.deallocate(allocator.allocate(4 * size, stream));
    const std::uint64_t before = sim::calls();
    for (std::int64_t bytes = 1; bytes < size; bytes *= 3) {
      const Array array = context.memory().allocate(DType::u8, {bytes}, context.device(0), stream);
      allocator.deallocate(allocator.allocate(bytes, stream));
    }
    EXPECT_EQ(sim::calls(), before);
  }
}

TEST_F(Simulator, CatchesReuseOnAnotherStreamWithoutItsEventWait) {
  const auto reuse = [&] {
    UserStream first(context, context.device(0));
    UserStream second(context, context.device(0));
    for (UserStream* stream : {&first, &second}) {
      stream->stall();
      stream->fill(
          context.memory().allocate(DType::u8, {2 * mebibyte}, context.device(0), stream->get()),
          1);
    }
    first.finish();
  };
  EXPECT_THAT(violations_of(reuse), IsEmpty());
  sim::ignore("cudaStreamWaitEvent");
  EXPECT_THAT(violations_of(reuse), Contains("race: a memset is not ordered after a memset"));
}

TEST_F(Simulator, SeesACacheLimitTakeEffectUnasked) {
  const Allocator allocator = context.memory().allocator(context.device(0));
  allocator.set_limits({.largest_cached_block = 4 * mebibyte});
  const Array small = buffer(context.device(0));
  const std::size_t before = sim::device_bytes_in_use();
  allocator.deallocate(allocator.allocate(64 * mebibyte));
  buffer(context.device(0));
  buffer(context.device(0));
  EXPECT_LT(sim::device_bytes_in_use(), before + 33 * mebibyte);
}

TEST_F(Simulator, SeesNoMoreCallsForAnotherStreamsMemoryAsBlocksGrowMany) {
  const Allocator allocator = context.memory().allocator(context.device(0));
  UserStream slow(context, context.device(0));
  std::vector<void*> blocks(4096);
  for (void*& block : blocks) block = allocator.allocate(512);
  slow.stall();
  for (void* block : blocks) allocator.deallocate(block, slow.get());
  const std::uint64_t before = sim::calls();
  for (std::size_t i = 0; i < 100; ++i) blocks[i] = allocator.allocate(512);
  EXPECT_LT(sim::calls() - before, 100 * 50);
  for (std::size_t i = 0; i < 100; ++i) allocator.deallocate(blocks[i]);
}

TEST_F(Simulator, SeesNoReuseAfterAnEventCouldNotBeRecorded) {
  const Allocator allocator = context.memory().allocator(context.device(0));
  const UserStream stream(context, context.device(0));
  void* block = allocator.allocate(2 * mebibyte, stream.get());
  sim::fail("cudaEventRecord", cudaErrorInvalidResourceHandle);
  allocator.deallocate(block);
  EXPECT_NE(context.memory().allocate(DType::u8, {2 * mebibyte}, context.device(0)).data(), block);
  EXPECT_EQ(allocator.stats().pending_bytes, 2 * mebibyte);
}

TEST_F(Simulator, FindsARaceEvenAfterTheWorkHasRun) {
  UserStream first(context, context.device(0));
  UserStream second(context, context.device(0));
  const Array array = buffer(context.device(0));
  EXPECT_THAT(violations_of([&] {
                first.fill(array, 1);
                std::this_thread::sleep_for(std::chrono::milliseconds(20));
                second.fill(array.slice(0, 5, 6), 2);
              }),
              ElementsAre("race: a memset is not ordered after a memset"));
  first.finish();
  second.finish();
}

TEST_F(Simulator, PoisonsFreshMemoryAndKeepsTheHostOut) {
  const Array fresh = context.memory().allocate(DType::u8, {4 * mebibyte}, context.device(0));
  EXPECT_THAT(read_back(context, fresh.slice(0, 0, 100)), Each(0xa5));
  std::array<int, 2> pipe_ends{};
  ASSERT_EQ(pipe(pipe_ends.data()), 0);
  EXPECT_EQ(write(pipe_ends[1], fresh.data(), 1), -1);
  EXPECT_EQ(errno, EFAULT);
  for (const int end : pipe_ends) close(end);
}

TEST_F(Simulator, EnforcesTheRulesOfDevicesAndMemory) {
  const DeviceScope scope(context, context.device(0));
  UserStream elsewhere(context, last_device());
  UserStream here(context, context.device(0));
  cudaEvent_t event = nullptr;
  void* memory = nullptr;
  EXPECT_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  EXPECT_CUDA(cudaMalloc(&memory, 1024));
  EXPECT_THAT(violations_of([&] {
                cudaStreamWaitEvent(here.get(), event, 0);
                cudaEventRecord(event, elsewhere.get());
                cudaMemsetAsync(memory, 0, 1025, here.get());
                cudaMemsetAsync(memory, 0, 1024, here.get());
                cudaFree(memory);
                cudaFree(memory);
              }),
              ElementsAre(HasSubstr("never recorded"), HasSubstr("another GPU's stream"),
                          HasSubstr("not CUDA's"), HasSubstr("freed while a memset may use it"),
                          HasSubstr("freed, or not CUDA's")));
  EXPECT_NE(cudaGetLastError(), cudaSuccess);
  EXPECT_CUDA(cudaEventDestroy(event));
}

TEST_F(Simulator, EnforcesTheRulesOfNccl) {
  ncclUniqueId id{};
  ASSERT_EQ(ncclGetUniqueId(&id), ncclSuccess);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const std::array devices{context.device(0), last_device()};
  const std::array buffers{buffer(devices[0]), buffer(devices[1])};
  std::array<ncclComm_t, 2> comms{};
  const auto in_group = [&](const std::function<void(int)>& each) {
    ncclGroupStart();
    for (int rank = 0; rank < 2; ++rank) {
      const DeviceScope scope(context, devices[rank]);
      each(rank);
    }
    ncclGroupEnd();
    for (ncclComm_t comm : comms) {
      for (ncclResult_t state = ncclInProgress; state == ncclInProgress;)
        ncclCommGetAsyncError(comm, &state);
    }
  };
  const auto broadcast = [&](int rank, std::size_t bytes) {
    void* data = buffers[rank].mutable_data();
    ncclBroadcast(data, data, bytes, ncclUint8, 0, comms[rank], nullptr);
  };
  in_group([&](int rank) { ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config); });

  EXPECT_THAT(
      violations_of([&] {
        const DeviceScope scope(context, devices[0]);
        broadcast(0, 8);
        ncclCommDestroy(comms[0]);
        in_group([&](int rank) {
          broadcast(rank, 8 + rank);
          void* memory = nullptr;
          if (rank == 0) cudaMalloc(&memory, 1);
        });
        std::this_thread::sleep_for(std::chrono::milliseconds(300));
        for (ncclComm_t comm : comms) ncclCommAbort(comm);
      }),
      AllOf(Contains(HasSubstr("outside a group")), Contains(HasSubstr("before it was finalized")),
            Contains(HasSubstr("half launched")),
            Contains(HasSubstr("disagree on the kind, size"))));
}

}  // namespace
}  // namespace repliq::test
