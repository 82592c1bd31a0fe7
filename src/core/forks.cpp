#include "core/forks.hpp"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include <pthread.h>

namespace repliq::detail {
namespace {

struct ForkHooks {
  std::mutex mutex;
  std::vector<const ForkHook::Steps*> steps;
};

ForkHooks& fork_hooks() {
  static auto* const hooks = new ForkHooks;  // Hooks in static variables may outlive any other.
  return *hooks;
}

void before_fork() {
  ForkHooks& hooks = fork_hooks();
  hooks.mutex.lock();
  std::for_each(hooks.steps.rbegin(), hooks.steps.rend(), [](auto* steps) { steps->before(); });
}

void after_fork_in_parent() {
  for (const ForkHook::Steps* steps : fork_hooks().steps) steps->in_parent();
  fork_hooks().mutex.unlock();
}

void after_fork_in_child() {
  ++fork_generation;
  for (const ForkHook::Steps* steps : fork_hooks().steps) steps->in_child();
  fork_hooks().mutex.unlock();
}

[[maybe_unused]] const int watches_forks =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

std::atomic<unsigned> fork_generation = 0;

ForkHook::ForkHook(Steps steps) : steps_(std::move(steps)) {
  const std::lock_guard lock(fork_hooks().mutex);
  fork_hooks().steps.push_back(&steps_);
}

ForkHook::~ForkHook() {
  const std::lock_guard lock(fork_hooks().mutex);
  std::erase(fork_hooks().steps, &steps_);
}

}  // namespace repliq::detail
