#include "net/membership/fork_fence.hpp"

#include <new>
#include <thread>
#include <utility>

#include <sys/mman.h>

namespace repliq::detail {

ForkFence::ForkFence() {
  static_assert(std::atomic<TimePoint>::is_always_lock_free);
  void* page =
      mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  page_.reset(new (page) Page);
}

void ForkFence::Unmap::operator()(Page* page) const noexcept { munmap(page, sizeof(Page)); }

bool ForkFence::is_vouched_for(TimePoint since, std::chrono::milliseconds patience) const {
  const TimePoint now = std::chrono::steady_clock::now();
  for (TimePoint asked = page_->asked; asked < now;) page_->asked.compare_exchange_weak(asked, now);

  // Counting pauses, and not time, keeps a freeze of the whole machine off the parent's account.
  constexpr std::chrono::milliseconds pause(5);
  std::chrono::milliseconds silence{};
  for (std::uint64_t polls = page_->polls;; std::this_thread::sleep_for(pause)) {
    const bool is_out = page_->is_out;
    const TimePoint vouched = page_->vouched;
    if (is_out) return vouched == TimePoint::max();
    if (vouched >= since) return true;
    const std::uint64_t before = std::exchange(polls, page_->polls);
    silence = polls == before ? silence + pause : std::chrono::milliseconds();
    if (silence > patience) return false;
  }
}

std::optional<ForkFence::TimePoint> ForkFence::poll() noexcept {
  ++page_->polls;
  const TimePoint asked = page_->asked;
  return asked > page_->vouched.load() ? std::optional(asked) : std::nullopt;
}

}  // namespace repliq::detail
