#include "group/watchdog.hpp"

#include <algorithm>
#include <utility>

#include "group/notices.hpp"

namespace repliq::detail {

Watchdog::Watchdog(Group& group, GpuCollectives& gpus)
    : group_(group),
      gpus_(gpus),
      calls_(group.endpoint_, group.telemetry_, {Tag::watched, Tag::watchdog}),
      finalize_hook_(group.endpoint().before_finalize([this] { thread_.wait(); })) {
  calls_.log() = group.log();
}

void Watchdog::watch(Collective collective) {
  std::unique_lock lock(mutex_);
  unconfirmed_.push_back(std::move(collective));
  if (unconfirmed_.size() > 1) return;
  lock.unlock();
  thread_.wait();  // It has seen an empty list, and is on its way out.
  calls_.set_limits(group_.limits());
  try {
    if (group_.ranks() == 1 || group_.endpoint().allows_threads()) return thread_.start();
  } catch (const std::system_error&) {
    // The system has no thread to spare.
  }
  confirm_all();
  synchronize();
}

void Watchdog::confirm(const Collective& collective) {
  calls_.run(collective.description, [&](Call& call) {
    call.depend_on_caller([&] {
      return std::ranges::all_of(collective.inputs, done) ? ""
                                                          : "has earlier work stuck on its stream";
    });
    gpus_.wait(call, "the GPUs", [&] { return std::ranges::all_of(collective.ends, done); });
    call.agree();
  });
}

void Watchdog::confirm_all() {
  std::unique_lock lock(mutex_);
  while (!unconfirmed_.empty()) {
    const Collective& oldest = unconfirmed_.front();
    lock.unlock();
    try {
      confirm(oldest);
      lock.lock();
      unconfirmed_.pop_front();
      ++confirmed_;
    } catch (const Error& error) {
      FatalError failure(
          error.code(),
          fmt::format("{}; so what the GPUs have computed since may be wrong", error.what()));
      const FatalError cause = group_.fail_later(failure.code(), failure.what());
      if (group_.tenure_ != nullptr) failure = cause;
      gpus_.abort();
      lock.lock();
      for (const Collective& collective : unconfirmed_) collective.on_failure();
      failure_ = failure;
      unconfirmed_.clear();
    }
    changed_.notify_all();
  }
}

void Watchdog::synchronize() {
  std::unique_lock lock(mutex_);
  const std::uint64_t awaited = confirmed_ + unconfirmed_.size();
  while (!changed_.wait_for(lock, std::chrono::milliseconds(20),
                            [&] { return failure_ || confirmed_ >= awaited; })) {
    lock.unlock();
    group_.stop_if_interrupted("the wait for queued averages");
    lock.lock();
  }
  if (failure_) throw FatalError(*failure_);
}

void Watchdog::warn_others(const FatalError& cause) {
  Mailbox notices(group_.endpoint(), Tag::watchdog);
  report_to_others(notices, cause);
}

void Watchdog::stop() noexcept {
  if (group_.is_forked()) return;
  calls_.fail_later(ErrorCode::other, "the context was closed");
  thread_.wait();
  finalize_hook_ = nullptr;
}

}  // namespace repliq::detail
