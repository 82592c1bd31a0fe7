#include "comm/job.hpp"

#include "comm/call.hpp"
#include "comm/mpi_library.hpp"
#include "core/backoff.hpp"
#include "core/fail.hpp"

namespace repliq::detail {

namespace {

constexpr std::chrono::milliseconds interrupt_period(20);

}  // namespace

void Job::run(std::string_view description, FunctionRef<void(Call&)> body) {
  refuse_if_started(description);
  run_here(description, body);
}

void Job::start(std::string_view description, Errand& errand) {
  refuse_if_started(description);
  refuse_if_forked(description);
  if (!worker_) {
    worker_.emplace([this] {
      try {
        run_here(started_->description, [&](Call& call) { started_->errand->carry_out(call); });
      } catch (...) {
        started_->error = std::current_exception();
      }
    });
  }
  started_ = {description, &errand};
  worker_->start();
}

std::exception_ptr Job::join() noexcept {
  if (worker_) worker_->wait();
  return std::exchange(started_, std::nullopt)->error;
}

void Job::wait_for_errand() {
  while (worker_ && !worker_->wait_for(interrupt_period)) {
    if (!failed_ && interrupted()) fail_for_interrupt(started_->description);
  }
}

bool Job::interrupted() const {
  if (!interrupt_) return false;
  thread_local Clock::time_point last_asked;
  if (Clock::now() - last_asked < interrupt_period) return false;
  const bool answer = interrupt_();
  last_asked = Clock::now();
  return answer;
}

void Job::stop_if_interrupted(std::string_view description) const {
  if (interrupted()) detail::fail(ErrorCode::interrupted, "{} was interrupted", description);
}

FatalError Job::fail_for_interrupt(std::string_view description) {
  return fail_later(ErrorCode::interrupted,
                    fmt::format("{} was interrupted on rank {} ({})", description, channel_.rank(),
                                channel_.host_name(channel_.rank())));
}

void Job::refuse_if_started(std::string_view description) const {
  if (started_) reject("cannot run {} before the wait for {}", description, started_->description);
}

void Job::run_here(std::string_view description, FunctionRef<void(Call&)> body) {
  refuse_if_forked(description);
  const std::lock_guard lock(mutex_);
  if (failure_) throw FatalError(*failure_);
  require_open(description);
  if (in_call_) reject("cannot run {} inside another collective call", description);
  if (mpi_is_finalized()) reject("cannot run {} after MPI_Finalize", description);

  in_call_ = true;
  Call call(*this, description, ++calls_);
  const auto ruin = [&](ErrorCode code, std::string_view cause) {
    call.abandon_buffers();
    if (!failure_) {
      fail(code, fmt::format("{} failed on rank {} ({}): {}", description, channel_.rank(),
                             channel_.host_name(channel_.rank()), cause));
    }
    timeline_.write_own_part();
    return *failure_;
  };
  try {
    const TraceScope traced(trace_, Trace::Kind::collective, description);
    if (log_.wants(LogLevel::debug)) log_.debug(fmt::format("call {}: {}", calls_, description));
    call.keep_alive();  // Hears of a failure that came while this rank was away.
    body(call);
    in_call_ = false;
  } catch (const AgreedError&) {
    in_call_ = false;
    throw;
  } catch (const Error& error) {
    throw ruin(error.code(), error.what());
  } catch (const std::exception& error) {
    throw ruin(ErrorCode::other, error.what());
  } catch (...) {
    throw ruin(ErrorCode::other, "an exception of unknown type");
  }
}

bool Job::close(std::chrono::milliseconds patience, FunctionRef<void(Call&)> last_step) noexcept {
  if (started_) {
    started_->errand->give_up();
    worker_->wait();
  }
  worker_.reset();
  const std::lock_guard lock(mutex_);
  service_is_progress_ = patience >= timeout_;
  timeout_ = std::min(timeout_, patience);
  const Clock::time_point give_up = Clock::now() + timeout_;
  while (!closed_ && !failure_ && !mpi_is_finalized()) {
    try {
      run_here("the context's destructor", [&](Call& call) {
        if (Clock::now() > give_up) detail::fail(ErrorCode::timeout, "other ranks went on");
        call.agree();
        last_step(call);
        timeline_.write(call);
      });
      closed_ = true;
      channel_.close();
      return true;
    } catch (const AgreedError&) {
      // The others now know that this rank is leaving, and will follow.
    } catch (const std::exception& error) {
      log_.error(error.what());
      break;
    }
  }
  closed_ = true;
  return false;
}

FatalError Job::fail_later(ErrorCode code, const std::string& message) {
  const std::lock_guard lock(cause_mutex_);
  if (!cause_) cause_.emplace(code, message);
  failed_ = true;
  return *cause_;
}

void Job::require_open(std::string_view action) const {
  if (closed_) reject("cannot run {}: the context has been destroyed", action);
  refuse_if_forked(action);
}

void Job::refuse_if_forked(std::string_view action) const {
  if (is_forked()) reject("cannot run {} in a process that was forked from its context's", action);
}

void Job::require_sound() const {
  if (!failed_) return;
  const std::lock_guard lock(cause_mutex_);
  throw FatalError(*cause_);
}

FatalError Job::fail(ErrorCode code, const std::string& message, bool tell_others) {
  if (!tell_others) failed_elsewhere_ = true;
  failure_ = fail_later(code, message);
  if (failed_elsewhere_) return *failure_;
  try {
    notices_.report(*failure_);
  } catch (const Error&) {
    // They will find out at their own deadlines.
  }
  return *failure_;
}

}  // namespace repliq::detail
