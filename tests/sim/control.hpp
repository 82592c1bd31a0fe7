#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

// A simulator of the CUDA runtime and NCCL that is harsher than hardware. It takes the place of
// libcudart and libnccl through LD_LIBRARY_PATH; docs/testing.md lists its rules. A broken rule
// aborts the process, unless a test is collecting violations.
//
// Variables: SIM_GPUS (4), SIM_SEED (1), SIM_VIRTUAL_MEMORY (1), SIM_PEER_ACCESS (1),
// SIM_CONTEXT_EVENTS (1), SIM_DRIVER (the toolkit's version), SIM_TEARDOWN_MS (0), and
// CUDA_VISIBLE_DEVICES.
namespace sim {

/// Makes the call after the next `skip` calls of `function` return `code`. For "NCCL kernel", a
/// broadcast is launched and never ends, and the communicator reports `code`. For
/// "ncclGetVersion", `code` is the version.
void fail(const std::string& function, int code, int skip = 0);
void fail_always(const std::string& function, int code);
/// Makes every call of `function` succeed and do nothing, as if the caller had left it out.
void ignore(const std::string& function);
/// Makes every call of `function` take that long before it does anything. For "NCCL teardown",
/// that is the time between the end of a communicator's kernels and the freeing of its memory.
void linger(const std::string& function, std::chrono::milliseconds time);
/// Holds every operation back for that long after it was queued.
void slow_down(std::chrono::milliseconds time);
/// Waits for all work on every GPU, but orders nothing, as the host is not told.
void let_work_finish();
/// Whether a failure that was asked for is still to come.
bool has_fault_pending();
/// Undoes fail, ignore, linger and slow_down, and revives a faulted GPU.
void heal();

void start_collecting_violations();
std::vector<std::string> stop_collecting_violations();

std::uint64_t calls(const std::string& function);
/// Of all functions together.
std::uint64_t calls();
bool has_context(int gpu);
std::size_t device_bytes_in_use();
/// Gives each GPU that much memory, until heal.
void set_gpu_bytes(std::size_t bytes);
/// The most that was in use on any GPU since the last call.
std::size_t take_peak_device_bytes();
std::size_t live_streams_and_events();
int live_communicators();

}  // namespace sim
