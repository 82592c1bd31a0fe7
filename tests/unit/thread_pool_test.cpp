#include "core/thread_pool.hpp"

#include <latch>
#include <stdexcept>

#include <gtest/gtest.h>
#include <unistd.h>

namespace repliq::detail {
namespace {

TEST(Tasks, RunOnTheSameThreadEachTime) {
  pid_t thread = 0;
  Task task([&] { thread = gettid(); });
  task.start();
  task.wait();
  const pid_t first = std::exchange(thread, 0);
  task.start();
  task.wait();
  EXPECT_EQ(thread, first);
  EXPECT_NE(thread, gettid());
}

TEST(Tasks, MayWaitForEachOther) {
  std::latch all_running(9);
  const std::deque<Task> helpers = start_helpers(8, [&] { all_running.arrive_and_wait(); });
  EXPECT_FALSE(helpers.front().finished());
  all_running.count_down();
  for (const Task& helper : helpers) EXPECT_TRUE(helper.wait_for(std::chrono::seconds(60)));
}

TEST(Tasks, KeepTheErrorOfTheirLastRun) {
  bool fails = true;
  Task task([&] {
    if (std::exchange(fails, false)) throw std::runtime_error("no");
  });
  task.start();
  task.wait();
  EXPECT_THROW(task.throw_if_failed(), std::runtime_error);
  task.start();
  task.wait();
  EXPECT_FALSE(task.error());
}

}  // namespace
}  // namespace repliq::detail
