#include "core/abandon.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "core/forks.hpp"

namespace repliq::detail {
namespace {

/// Runs `work`, unless static objects may have been destroyed. An exit waits for it, but only
/// for two seconds, since a deleter of the application's may be waiting for the thread that exits.
void unless_exiting(const std::function<void()>& work) {
  static std::atomic<bool> is_exiting = false;
  static std::atomic<int> running = 0;
  static const HomeProcess home;
  [[maybe_unused]] static const int is_registered = std::atexit([] {
    is_exiting = true;
    for (int tries = 0; tries < 2000 && running > 0 && !home.is_forked(); ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
  ++running;
  if (!is_exiting) work();
  --running;
}

}  // namespace

void abandon(std::shared_ptr<const void> object) noexcept {
  // A list, rather than a bare leak, so that leak checkers stay useful.
  struct Kept {
    std::shared_ptr<const void> object;
    Kept* next;
  };
  static std::atomic<Kept*> newest = nullptr;
  auto* kept = new Kept{std::move(object), nullptr};  // NOLINT(*-unhandled-exception-at-new)
  kept->next = newest.exchange(kept);
}

void release_when(std::shared_ptr<const void> object, std::function<bool()> is_unused) noexcept {
  // The thread takes it out of here, so that it is still here if none can be started.
  const auto kept = std::make_shared<std::shared_ptr<const void>>(std::move(object));
  try {
    unless_exiting([] {});  // The exit handler is registered before an exit can begin.
    std::thread([kept, is_unused = std::move(is_unused)] {
      for (int pause = 10; *kept; pause = std::min(2 * pause, 1000)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(pause));
        unless_exiting([&] {
          if (is_unused()) kept->reset();
        });
      }
    }).detach();
  } catch (const std::exception&) {
    abandon(kept);
  }
}

}  // namespace repliq::detail
