#pragma once

#include <atomic>
#include <functional>

namespace repliq::detail {

/// How many forks lie between this process and the one that loaded the library.
extern std::atomic<unsigned> fork_generation;

/// Tells the process that made it from a child of that process. Unlike getpid, it makes no system
/// call.
class HomeProcess {
 public:
  bool is_forked() const noexcept {
    return generation_ != fork_generation.load(std::memory_order_relaxed);
  }

 private:
  unsigned generation_ = fork_generation;
};

/// Runs its steps around each fork of the process, for as long as it lives. As with pthread_atfork,
/// the newest hook is first before a fork, and last after it. No step may make or destroy a hook.
class ForkHook {
 public:
  struct Steps {
    std::function<void()> before = [] {};
    std::function<void()> in_parent = [] {};
    std::function<void()> in_child = [] {};
  };

  explicit ForkHook(Steps steps);
  ~ForkHook();
  ForkHook(const ForkHook&) = delete;
  ForkHook& operator=(const ForkHook&) = delete;

 private:
  Steps steps_;
};

}  // namespace repliq::detail
