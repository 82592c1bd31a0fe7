#pragma once

#include <nccl.h>

// NCCL takes half a second to abort or destroy a communicator, as it waits for its threads to wake
// up. An abort stops the kernels first, within milliseconds.
namespace repliq::detail {

/// Calls ncclCommAbort or ncclCommDestroy on a thread that can be left behind, if there is one to
/// be had. wait_for_nccl_teardown waits for it, and so does the exit of the process.
void start_teardown(ncclResult_t (*end)(ncclComm_t), ncclComm_t communicator, int ordinal) noexcept;

/// Whether a new communicator would fit beside an old one, on that GPU and in the /dev/shm of a
/// node with that many ranks.
bool has_room_for_a_communicator(int ordinal, std::size_t node_ranks) noexcept;

}  // namespace repliq::detail
