#include "core/thread_pool.hpp"

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include <pthread.h>

namespace repliq::detail {

class ThreadPool {
 public:
  /// Never destroyed, since idle threads may be waiting in it as the process exits.
  static ThreadPool& instance() {
    static auto* const pool = new ThreadPool;
    return *pool;
  }

  void start(Task& task) {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) {
      idle_.reserve(threads_ + 1);
      std::thread([this, &task] { serve(&task); }).detach();
      ++threads_;
    } else {
      idle_.back()->task = &task;
      idle_.back()->woken.notify_one();
      idle_.pop_back();
    }
    task.running_ = true;
    task.error_ = nullptr;
  }

  void wait(const Task& task) {
    std::unique_lock lock(mutex_);
    task_finished_.wait(lock, [&] { return !task.running_; });
  }

  bool wait_for(const Task& task, std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    const auto finished = [&] { return !task.running_; };
    return time.count() > 0 ? task_finished_.wait_for(lock, time, finished) : finished();
  }

 private:
  struct Slot {
    Task* task;
    std::condition_variable woken{};
  };

  void serve(Task* first) {
    constexpr std::chrono::minutes longest_idle(10);
    pthread_setname_np(pthread_self(), "repliq-pool");
    Slot slot{first};
    std::unique_lock lock(mutex_);
    while (slot.woken.wait_for(lock, longest_idle, [&] { return slot.task != nullptr; })) {
      Task& task = *std::exchange(slot.task, nullptr);
      lock.unlock();
      try {
        task.work_();
      } catch (...) {
        task.error_ = std::current_exception();
      }
      // The thread is idle by the time that the task is seen to finish, and so serves the next.
      lock.lock();
      idle_.push_back(&slot);
      task.running_ = false;
      task_finished_.notify_all();
    }
    std::erase(idle_, &slot);
    --threads_;
  }

  std::mutex mutex_;
  std::condition_variable task_finished_;
  std::vector<Slot*> idle_;
  std::size_t threads_ = 0;
};

// A forked child has none of the pool's threads, so it starts over in the same place.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const ForkHook renew_thread_pool({.in_child = [] { new (&ThreadPool::instance()) ThreadPool; }});

void Task::start() {
  home_ = {};
  ThreadPool::instance().start(*this);
}

void Task::wait() const noexcept {
  if (!home_.is_forked()) ThreadPool::instance().wait(*this);
}

bool Task::wait_for(std::chrono::milliseconds time) const noexcept {
  return ThreadPool::instance().wait_for(*this, time);
}

}  // namespace repliq::detail
