#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "sim/memory.hpp"
#include "sim/scheduler.hpp"

namespace sim {

/// Thrown inside a simulated call to make it return `code`.
struct Status {
  int code;
};

/// Everything that is simulated in this process, under one mutex. It is never destroyed, as
/// kernels are registered before main and released after it.
struct Machine {
  static Machine& get();

  /// Reports a broken rule.
  void violation(const std::string& message);
  /// The same, and makes the call fail.
  [[noreturn]] void refuse(int code, const std::string& message);
  /// Counts a call, with the mutex released if it lingers. Returns the status that a test wants
  /// from it instead of its work.
  std::optional<int> intercept(const std::string& function);
  /// The calling thread's GPU, on which this makes a context if there is none.
  int bind_current_gpu();
  void check_gpu(int gpu) const;
  void require_no_launch_in_progress(const std::string& function);
  /// Waits for all work on the current GPU, as a free does. Meanwhile other threads can query that
  /// GPU, but cannot launch a kernel there, or make, record or destroy an event.
  void drain_for_a_free();

  std::mutex mutex;
  /// For each ordinal, which of the machine's GPUs it is.
  const std::vector<int> visible_gpus;
  const int gpus;
  const int driver_version;
  const bool virtual_memory;
  const bool peer_access;
  const bool context_events;
  std::mt19937_64 random;
  Scheduler scheduler{mutex, random};
  Memory memory;

  std::set<int> contexts;
  std::set<std::pair<int, int>> enabled_peers;
  std::multiset<int> draining_gpus;
  int launches_in_progress = 0;
  int communicators = 0;
  int sticky_error = 0;
  bool exiting = false;

  struct Fault {
    int code;
    int skip;
    bool lasts;
  };
  std::map<std::string, Fault> faults;
  std::set<std::string> ignored;
  std::map<std::string, std::chrono::milliseconds> lingering;
  std::map<std::string, std::uint64_t> calls;
  std::optional<std::vector<std::string>> collected_violations;

 private:
  Machine();
};

int& current_gpu();

/// Runs the body of a CUDA runtime or driver function, and returns its status.
int run_cuda_call(const std::string& function, const std::function<void(Machine&)>& body);

}  // namespace sim
