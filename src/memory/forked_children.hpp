#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "core/backoff.hpp"
#include "core/forks.hpp"
#include "core/unique_handle.hpp"
#include "memory/block.hpp"
#include "memory/reclaimers.hpp"

namespace repliq::detail {

/// Keeps shared memory from reuse while a forked child, such as a data loader's worker, may read
/// it. A fork does not copy such memory, so the child would see whatever came to lie there next.
class ForkedChildren final : public Reclaimable {
 public:
  ForkedChildren();
  /// What children can still read is never freed.
  ~ForkedChildren() override;

  /// How many forks there have been. Memory that is taken now is unknown to those children.
  std::uint64_t forks() const noexcept { return forks_.load(std::memory_order_relaxed); }
  /// Keeps `memory` until every child after the first `forks` has exited or called exec.
  void keep(std::uint64_t forks, const std::shared_ptr<const void>& memory) noexcept;
  void keep(std::uint64_t forks, Block block) noexcept;
  /// Lets go of what only departed children could read.
  void purge() noexcept override;
  /// The same, but cheap enough to call for each array.
  void purge_now_and_then() noexcept;

 private:
  struct Child {
    std::uint64_t number;
    /// The reading end of a pipe whose other end the child has. Without one, it never departs.
    Descriptor lifeline;
    std::vector<std::shared_ptr<const void>> kept{};
  };

  void before_fork();
  /// Needs the mutex.
  std::list<Child> take_departed() noexcept;

  std::mutex mutex_;
  std::list<Child> children_;
  Descriptor childs_end_;
  std::atomic<std::uint64_t> forks_ = 0;
  std::atomic<bool> any_ = false;
  std::atomic<Clock::time_point> next_purge_{};
  HomeProcess home_;
  ForkHook hook_;
};

}  // namespace repliq::detail
