#include "memory/forked_children.hpp"

#include <array>

#include <fcntl.h>
#include <poll.h>

#include "core/abandon.hpp"

namespace repliq::detail {
namespace {

bool has_hung_up(const Descriptor& pipe) {
  pollfd request{pipe.get(), POLLIN, 0};
  return poll(&request, 1, 0) == 1;
}

}  // namespace

ForkedChildren::ForkedChildren()
    : hook_({.before = [this] { before_fork(); },
             .in_parent =
                 [this] {
                   childs_end_ = Descriptor();
                   mutex_.unlock();
                 },
             .in_child =
                 [this] {
                   childs_end_.leak();
                   mutex_.unlock();
                 }}) {}

ForkedChildren::~ForkedChildren() {
  purge();
  const std::lock_guard lock(mutex_);
  for (const Child& child : children_) {
    for (const auto& memory : child.kept) abandon(memory);
  }
}

void ForkedChildren::before_fork() {
  mutex_.lock();
  if (home_.is_forked()) return;  // A grandchild inherits its parent's end of the pipe.
  // Freeing memory takes other locks, so that is left for later.
  children_.remove_if(
      [](const Child& old) { return old.kept.empty() && has_hung_up(old.lifeline); });
  std::array ends{-1, -1};
  [[maybe_unused]] const int status = pipe2(ends.data(), O_CLOEXEC);
  children_.push_back({++forks_, Descriptor(ends[0])});
  childs_end_ = Descriptor(ends[1]);
  any_ = true;
}

void ForkedChildren::keep(std::uint64_t forks, const std::shared_ptr<const void>& memory) noexcept {
  if (forks == forks_ || !memory || home_.is_forked()) return;
  purge_now_and_then();
  try {
    const std::lock_guard lock(mutex_);
    for (Child& child : children_) {
      if (child.number > forks) child.kept.push_back(memory);
    }
  } catch (const std::bad_alloc&) {
    abandon(memory);
  }
}

void ForkedChildren::keep(std::uint64_t forks, Block block) noexcept {
  if (forks == forks_ || !block) return;
  try {
    keep(forks, std::make_shared<Block>(std::move(block)));
  } catch (const std::bad_alloc&) {
    block.hold_until(never());  // NOLINT(bugprone-use-after-move): it has not been moved.
  }
}

std::list<ForkedChildren::Child> ForkedChildren::take_departed() noexcept {
  std::list<Child> departed;
  for (auto next = children_.begin(); next != children_.end();) {
    const auto child = next++;
    if (has_hung_up(child->lifeline)) departed.splice(departed.end(), children_, child);
  }
  any_ = !children_.empty();
  return departed;
}

void ForkedChildren::purge() noexcept {
  if (!any_ || home_.is_forked()) return;
  std::unique_lock lock(mutex_);
  const std::list<Child> departed = take_departed();
  lock.unlock();
}

void ForkedChildren::purge_now_and_then() noexcept {
  if (!any_ || Clock::now() < next_purge_.load()) return;
  next_purge_ = Clock::now() + std::chrono::milliseconds(1);
  purge();
}

}  // namespace repliq::detail
