#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

// A simulator of the CUDA runtime and NCCL that is harsher than hardware. It takes the place of
// libcudart and libnccl through LD_LIBRARY_PATH; docs/testing.md lists its rules. A broken rule
// aborts the process, unless a test is collecting violations.
//
// Variables: SIM_GPUS (4), SIM_SEED (1), SIM_VIRTUAL_MEMORY (1), SIM_PEER_ACCESS (1),
// SIM_CONTEXT_EVENTS (1), SIM_DRIVER (the toolkit's version), and CUDA_VISIBLE_DEVICES.
namespace sim {

/// Makes the call after the next `skip` calls of `function` return `code`. For "NCCL kernel", a
/// broadcast is launched and never ends, and the communicator reports `code`. For
/// "ncclGetVersion", `code` is the version.
void fail(const std::string& function, int code, int skip = 0);
/// Makes every call of `function` succeed and do nothing, as if the caller had left it out.
void ignore(const std::string& function);
/// Undoes fail and ignore, and revives a faulted GPU.
void heal();

void start_collecting_violations();
std::vector<std::string> stop_collecting_violations();

std::uint64_t calls(const std::string& function);
/// Of all functions together.
std::uint64_t calls();
bool has_context(int gpu);
std::size_t device_bytes_in_use();
std::size_t live_streams_and_events();
int live_communicators();

}  // namespace sim
