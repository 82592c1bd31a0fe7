#include "group/nccl/teardown.hpp"

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "core/backoff.hpp"
#include "core/forks.hpp"
#include "core/units.hpp"
#include "device/cuda/runtime.hpp"
#include "group/nccl_transport.hpp"

namespace repliq::detail {
namespace {

std::atomic<int> running_teardowns = 0;
/// An abort can block for good, so each is waited for only until this time.
constinit std::atomic<Clock::time_point> end_of_patience;  // NOLINT(*-static-initialization)

}  // namespace

void start_teardown(ncclResult_t (*end)(ncclComm_t), ncclComm_t communicator,
                    int ordinal) noexcept {
  if (cuda_is_unloading()) return;
  static const HomeProcess home;
  [[maybe_unused]] static const int is_registered = std::atexit([] {
    if (!home.is_forked()) wait_for_nccl_teardown();
  });
  end_of_patience = Clock::now() + std::chrono::seconds(3);
  ++running_teardowns;
  try {
    std::thread([=] {
      adopt_gpu(ordinal);
      end(communicator);
      --running_teardowns;
    }).detach();
  } catch (const std::exception&) {
    --running_teardowns;  // The communicator goes with the process.
  }
}

void wait_for_nccl_teardown() noexcept {
  for (const auto start = Clock::now();
       running_teardowns > 0 && Clock::now() < end_of_patience.load();)
    back_off(Clock::now() - start);
}

bool has_room_for_a_communicator(int ordinal, std::size_t node_ranks) noexcept try {
  if (cuda_is_unloading()) return false;
  // A rank takes at least 33 MiB of /dev/shm, and more if its transfers go through that.
  return free_and_total_bytes(ordinal).first >= 2048 * mib &&
         std::filesystem::space("/dev/shm").available >= node_ranks * 128 * mib;
} catch (const std::exception&) {
  return false;
}

}  // namespace repliq::detail
