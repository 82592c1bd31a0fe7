#include <filesystem>
#include <fstream>
#include <thread>

#include "support/job.hpp"

namespace repliq::test {
namespace {

using Contexts = JobTest;

TEST_F(Contexts, AThreadHasACurrentDevice) {
  EXPECT_EQ(context.current_device(), context.device(0));
  {
    const DeviceScope scope(context, last_device());
    EXPECT_EQ(context.current_device(), last_device());
    std::jthread([&] { EXPECT_EQ(context.current_device(), context.device(0)); }).join();
  }
  EXPECT_EQ(context.current_device(), context.device(0));
  EXPECT_THAT(message_of([&] { context.device(64); }), HasSubstr("there is no device 64"));
}

TEST_F(Contexts, CopyBetweenAllTheirDevices) {
  const Bytes values = pattern(5 * mebibyte + 6, 1);
  const auto strided = [](const Array& whole) {
    return whole.reshape({2, whole.elements() / 2}).slice(1, 0, 100).transpose();
  };
  const Array there = on(last_device(), values);
  for (const Device device : {Device{}, context.device(0), last_device()}) {
    EXPECT_TRUE(read_back(context, context.memory().clone(there, device)) == values);
    EXPECT_EQ(read_back(context, context.memory().clone(strided(there), device)),
              read_back(context, strided(Array::borrow(values))));
  }
  EXPECT_THAT(message_of([&] { context.memory().copy(there, there.slice(0, 0, 1)); }),
              HasSubstr("cannot copy U8[1] into U8[5242886]"));
}

TEST_F(Contexts, GatherBytesOfAnySizeFromEveryRank) {
  const auto bytes_of = [](int rank) {
    return std::string(rank % 3 * 100'000, static_cast<char>(rank));
  };
  const std::vector<std::string> all = context.all_gather(bytes_of(context.rank()));
  ASSERT_EQ(all.size(), context.ranks());
  for (int rank = 0; rank < context.ranks(); ++rank) EXPECT_TRUE(all[rank] == bytes_of(rank));
}

TEST_F(Contexts, AWarmBroadcastStartsNoThread) {
  const auto newest_thread = [] {
    int newest = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(entry.path() / "comm") >> name;
      if (name == "repliq-pool") newest = std::max(newest, std::stoi(entry.path().filename()));
    }
    return newest;
  };
  const Bytes values = pattern(16 * mebibyte, 1);
  for (int round = 0; round < 3; ++round) store.broadcast({{"w", Array::borrow(values)}}, 0);
  const int warm = newest_thread();
  for (int round = 0; round < 3; ++round) store.broadcast({{"w", Array::borrow(values)}}, 0);
  EXPECT_EQ(newest_thread(), warm);
  if (context.rank() == 0) EXPECT_GT(warm, 0);
}

TEST(OwnCommunicator, SplitsTheJobAndIsLeftAlone) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank() % 2, -world_rank(), &half);
  int stray = 0;
  MPI_Request application_receive = MPI_REQUEST_NULL;
  MPI_Irecv(&stray, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &application_receive);
  {
    Context context(half, {.shared_memory = false});
    EXPECT_EQ(context.ranks(), (world_size() + 1 - world_rank() % 2) / 2);
    Store store(context, "half");
    const std::vector<int> mine{world_rank()};
    store.broadcast({{"lowest", Array::borrow(mine)}}, context.ranks() - 1);
    EXPECT_TRUE(holds(context, store, "lowest", std::vector{world_rank() % 2}));
  }
  int matched = 0;
  MPI_Test(&application_receive, &matched, MPI_STATUS_IGNORE);
  EXPECT_EQ(matched, 0);
  MPI_Cancel(&application_receive);
  MPI_Wait(&application_receive, MPI_STATUS_IGNORE);
  MPI_Comm_free(&half);
}

TEST(Lifetimes, StoresAndArraysOutliveTheirContext) {
  const SharedFolder folder;
  const Bytes values = pattern(100'000, 1);
  std::optional<Store> store;
  {
    Context context;
    store.emplace(context, "test");
    store->broadcast({{"w", Array::borrow(values)}}, 0);
  }
  EXPECT_THAT(message_of([&] { store->sync(); }), HasSubstr("the context has been destroyed"));
  if (world_rank() == 0) store.reset();
  barrier();
  if (store) save(*store, folder / std::to_string(world_rank()));
  barrier();

  if (world_size() == 1) return;
  Context context;
  Store reloaded(context, "test");
  load(reloaded, folder / std::to_string(last_rank()));
  EXPECT_TRUE(holds(context, reloaded, "w", values));
}

TEST_F(Contexts, RepeatedUpdatesHoldTwoCopiesAndThenAllocateNothing) {
  const Bytes values = pattern(12 * mebibyte, 1);
  std::vector<NamedArray> arrays;
  for (std::int64_t i = 0; i < 6; ++i) {
    const Array part = Array::borrow(values).slice(0, 2 * i * mebibyte, 2 * (i + 1) * mebibyte);
    arrays.push_back({std::to_string(i), part});
  }
  std::uint64_t warm_misses = 0;
  for (int round = 0; round < 8; ++round) {
    if (round == 3) warm_misses = replica_stats(context).misses;
    store.broadcast(arrays, 0);
  }
  EXPECT_EQ(replica_stats(context).misses, warm_misses);
  EXPECT_LE(replica_stats(context).peak_reserved_bytes, 2 * values.size() + 2 * mebibyte);

  if (sum_over_ranks(context.counters().shared_memory.bytes_received) == 0 || context.nodes() > 1)
    return;
  for (int round = 0; round < 8; ++round) store.broadcast(arrays, round % context.ranks());
  EXPECT_LE(sum_over_ranks(context.memory().host_replica_stats().reserved_bytes),
            2 * values.size());
}

TEST_F(Contexts, OneSmallArrayDoesNotPinItsVersion) {
  const Bytes values = pattern(kibibyte, 1);
  const auto descriptors_and_mappings = [] {
    std::ifstream maps("/proc/self/maps");
    std::ptrdiff_t count = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    for (std::string line; std::getline(maps, line);)
      count += line.find("memfd:repliq") != std::string::npos ? 1 : 0;
    return count;
  };
  store.broadcast({{"0", Array::borrow(values)}}, 0);
  const std::ptrdiff_t before = descriptors_and_mappings();
  std::vector<NamedArray> arrays;
  arrays.reserve(10'000);
  for (int i = 0; i < 10'000; ++i) arrays.push_back({std::to_string(i), Array::borrow(values)});
  store.broadcast(arrays, 0);
  EXPECT_LE(descriptors_and_mappings(), before + std::ptrdiff_t{2} * context.ranks());

  const Array held = store.get("5000");
  store.broadcast(arrays, 0);
  EXPECT_LE(replica_stats(context).live_bytes, 10'000 * kibibyte + 512 * kibibyte);
  EXPECT_EQ(read_back(context, held), values);
}

}  // namespace
}  // namespace repliq::test
