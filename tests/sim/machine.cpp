#include "sim/machine.hpp"

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <thread>
#include <utility>

#include <cuda_runtime_api.h>

#include "sim/control.hpp"

namespace sim {
namespace {

int setting(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr ? std::stoi(text) : otherwise;
}

/// As in CUDA, the list ends at its first entry that names no GPU.
std::vector<int> find_visible_gpus(int count) {
  std::vector<int> visible(count);
  std::iota(visible.begin(), visible.end(), 0);
  const char* text = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (text == nullptr) return visible;
  visible.clear();
  std::istringstream list(text);
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < count; list.ignore()) visible.push_back(gpu);
  return visible;
}

template <class Action>
auto locked(Action action) {
  Machine& machine = Machine::get();
  const std::lock_guard lock(machine.mutex);
  return action(machine);
}

}  // namespace

Machine::Machine()
    : visible_gpus(find_visible_gpus(setting("SIM_GPUS", 4))),
      gpus(static_cast<int>(visible_gpus.size())),
      driver_version(setting("SIM_DRIVER", CUDART_VERSION)),
      virtual_memory(setting("SIM_VIRTUAL_MEMORY", 1) != 0),
      peer_access(setting("SIM_PEER_ACCESS", 1) != 0),
      context_events(setting("SIM_CONTEXT_EVENTS", 1) != 0),
      random(setting("SIM_SEED", 1)) {
  lingering["NCCL teardown"] = std::chrono::milliseconds(setting("SIM_TEARDOWN_MS", 0));
  static_cast<void>(std::atexit([] { locked([](Machine& machine) { machine.exiting = true; }); }));
}

Machine& Machine::get() {
  static auto* const machine = new Machine;
  return *machine;
}

void Machine::violation(const std::string& message) {
  if (collected_violations) return collected_violations->push_back(message);
  static_cast<void>(std::fprintf(stderr, "simulator: %s\n", message.c_str()));
  std::abort();
}

void Machine::refuse(int code, const std::string& message) {
  violation(message);
  throw Status{code};
}

std::optional<int> Machine::intercept(const std::string& function) {
  ++calls[function];
  const auto start = std::chrono::steady_clock::now();
  const auto lingers = [&] {
    const auto slow = lingering.find(function);
    return slow != lingering.end() && std::chrono::steady_clock::now() - start < slow->second;
  };
  const auto is_held_up = [&] {
    return draining_gpus.contains(current_gpu()) &&
           (function == "cudaLaunchKernel" || function == "cudaEventCreateWithFlags" ||
            function == "cudaEventRecord" || function == "cudaEventDestroy");
  };
  while (lingers() || is_held_up()) {
    mutex.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    mutex.lock();
  }
  if (exiting) violation(function + " was called after the runtime was unloaded");
  if (ignored.contains(function)) return 0;
  const auto fault = faults.find(function);
  if (fault == faults.end() || fault->second.skip-- > 0) return std::nullopt;
  return fault->second.lasts ? fault->second.code : faults.extract(fault).mapped().code;
}

int Machine::bind_current_gpu() {
  contexts.insert(current_gpu());
  return current_gpu();
}

void Machine::check_gpu(int gpu) const {
  if (gpu < 0 || gpu >= gpus) throw Status{cudaErrorInvalidDevice};
}

void Machine::require_no_launch_in_progress(const std::string& function) {
  if (launches_in_progress > 0) violation(function + " while a collective is half launched");
}

void Machine::drain_for_a_free() {
  const auto entry = draining_gpus.insert(bind_current_gpu());
  const std::shared_ptr<void> at_end(nullptr, [&](void*) { draining_gpus.erase(entry); });
  scheduler.wait(scheduler.everything_on(*entry));
}

int& current_gpu() {
  thread_local int gpu = 0;
  return gpu;
}

int run_cuda_call(const std::string& function, const std::function<void(Machine&)>& body) {
  return locked([&](Machine& machine) {
    if (machine.sticky_error != 0) return machine.sticky_error;
    machine.memory.check_watches();
    if (const std::optional<int> code = machine.intercept(function)) {
      if (*code == cudaErrorIllegalAddress) machine.sticky_error = *code;
      return *code;
    }
    try {
      body(machine);
      return 0;
    } catch (const Status& status) {
      return status.code;
    }
  });
}

void fail(const std::string& function, int code, int skip) {
  locked([&](Machine& machine) { machine.faults[function] = {code, skip, false}; });
}

void fail_always(const std::string& function, int code) {
  locked([&](Machine& machine) { machine.faults[function] = {code, 0, true}; });
}

void ignore(const std::string& function) {
  locked([&](Machine& machine) { machine.ignored.insert(function); });
}

void linger(const std::string& function, std::chrono::milliseconds time) {
  locked([&](Machine& machine) { machine.lingering[function] = time; });
}

void slow_down(std::chrono::milliseconds time) {
  locked([&](Machine& machine) { machine.scheduler.least_delay = time; });
}

void let_work_finish() {
  locked([](Machine& machine) {
    for (int gpu = 0; gpu < machine.gpus; ++gpu)
      machine.scheduler.wait(machine.scheduler.everything_on(gpu));
  });
}

bool has_fault_pending() {
  return locked([](Machine& machine) { return !machine.faults.empty(); });
}

void heal() {
  locked([](Machine& machine) {
    machine.faults.clear();
    machine.ignored.clear();
    machine.lingering.clear();
    machine.scheduler.least_delay = {};
    machine.sticky_error = 0;
    machine.memory.gpu_bytes = usual_gpu_bytes;
  });
}

void start_collecting_violations() {
  locked([](Machine& machine) { machine.collected_violations.emplace(); });
}

std::vector<std::string> stop_collecting_violations() {
  return locked([](Machine& machine) { return *std::exchange(machine.collected_violations, {}); });
}

std::uint64_t calls(const std::string& function) {
  return locked([&](Machine& machine) { return machine.calls[function]; });
}

std::uint64_t calls() {
  return locked([](Machine& machine) {
    std::uint64_t total = 0;
    for (const auto& [function, count] : machine.calls) total += count;
    return total;
  });
}

bool has_context(int gpu) {
  return locked([&](Machine& machine) { return machine.contexts.contains(gpu); });
}

std::size_t device_bytes_in_use() {
  return locked([](Machine& machine) {
    std::size_t bytes = 0;
    for (int gpu = 0; gpu < machine.gpus; ++gpu) bytes += machine.memory.bytes_in_use(gpu);
    return bytes;
  });
}

void set_gpu_bytes(std::size_t bytes) {
  locked([&](Machine& machine) { machine.memory.gpu_bytes = bytes; });
}

std::size_t take_peak_device_bytes() {
  return locked([](Machine& machine) {
    std::size_t now = 0;
    for (int gpu = 0; gpu < machine.gpus; ++gpu)
      now = std::max(now, machine.memory.bytes_in_use(gpu));
    return std::exchange(machine.memory.peak_bytes, now);
  });
}

std::size_t live_streams_and_events() {
  return locked([](Machine& machine) { return machine.scheduler.live_handles(); });
}

int live_communicators() {
  return locked([](Machine& machine) { return machine.communicators; });
}

}  // namespace sim
