#include "sim/step_kernels.hpp"

#include <cstring>
#include <utility>

namespace sim {
namespace {

using namespace repliq::detail;

/// Takes the threads upwards and downwards in turn, so that one which relies on another between two
/// barriers goes wrong.
struct LoopTeam {
  template <class Work>
  void each(Work work) {
    for (unsigned turn = 0; turn < threads_per_block; ++turn)
      work(upwards ? turn : threads_per_block - 1 - turn);
  }
  template <class Work>
  std::uint64_t scan(ThreadSums& before, Work work) {
    each([&](unsigned thread) { before[thread] = work(thread); });
    std::uint64_t total = 0;
    for (std::uint64_t& sum : before) total += std::exchange(sum, total);
    return total;
  }

  bool upwards;
};

/// Shared memory starts out with anything in it.
template <class Memory, class Body>
void for_each_team(std::size_t blocks, Body body) {
  for (std::size_t index = blocks; index-- > 0;) {
    Memory memory;
    std::memset(&memory, 0xa5, sizeof memory);
    LoopTeam team{index % 2 == 0};
    body(team, index, memory);
  }
}

}  // namespace

void run_encode_kernel(const EncodeArgs& args, std::size_t blocks) {
  for_each_team<EncoderMemory>(blocks, [&](LoopTeam& team, std::size_t index, auto& memory) {
    encode_team(team, args, index, memory);
  });
}

void run_join_kernel(const EncodeArgs& args, std::size_t blocks) {
  for_each_team<ThreadSums>(blocks, [&](LoopTeam& team, std::size_t index, auto& memory) {
    join_team(team, args, index, memory);
  });
}

void run_decode_kernel(const DecodeArgs& args, std::size_t blocks) {
  for_each_team<DecoderMemory>(blocks, [&](LoopTeam& team, std::size_t index, auto& memory) {
    decode_team(team, args, index, memory);
  });
}

}  // namespace sim
