#include "group/group.hpp"

#include "core/abandon.hpp"
#include "core/backoff.hpp"
#include "core/fail.hpp"
#include "group/call.hpp"
#include "group/fabric.hpp"
#include "group/notices.hpp"
#include "group/watchdog.hpp"

namespace repliq::detail {

namespace {

constexpr std::chrono::milliseconds interrupt_period(20);

}  // namespace

Group::Group(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<Telemetry> telemetry, Tags tags)
    : endpoint_(std::move(endpoint)),
      tags_(tags),
      peers_(endpoint_->peers()),
      telemetry_(std::move(telemetry)),
      notices_(*endpoint_, tags.notices),
      log_(peers_.rank(), Settings{}.log_level),
      ahead_([this] { run_here(ahead_description_.load(), ahead_body_); }),
      background_([this] {
        if (ahead_description_ != nullptr) ahead_.wait();
        run_here(
            started_->description, [&](Call& call) { started_->body->run_in(call); }, true);
      }) {}

Group::~Group() {
  for (auto& memory : abandoned_) detail::abandon(std::move(memory));
}

std::string Group::name_with_host(int rank) const {
  return fmt::format("rank {} (on {})", rank, peers_.host_name(rank));
}

void Group::set_fabric(std::unique_ptr<Fabric> fabric) {
  fabric_ = std::move(fabric);
  if (GpuCollectives* gpus = fabric_->devices.transport->gpu_collectives())
    watchdog_ = std::make_unique<Watchdog>(*this, *gpus);
}

void Group::synchronize() const {
  if (watchdog_ && !is_forked()) watchdog_->synchronize();
}

void Group::run(std::string_view description, FunctionRef<void(Call&)> body) {
  refuse_if_started(description);
  wait_for_call_ahead();
  run_here(description, body);
}

void Group::start(std::string_view description, BackgroundCall& body) {
  refuse_if_started(description);
  refuse_if_forked(description);
  started_ = {description, &body};
  caller_is_busy_ = true;
  try {
    background_.start();
  } catch (...) {
    caller_is_busy_ = false;
    started_.reset();
    throw;
  }
}

std::exception_ptr Group::join() noexcept {
  caller_is_busy_ = ahead_is_unawaited_ = false;
  background_.wait();
  started_.reset();
  return background_.error();
}

void Group::wait_for_background_call() {
  caller_is_busy_ = ahead_is_unawaited_ = false;
  wait_for(background_, started_->description);
}

void Group::start_ahead(const char* description, std::function<void(Call&)> body) {
  refuse_if_started(description);
  wait_for_call_ahead();
  ahead_description_ = description;
  ahead_body_ = std::move(body);
  try {
    if (ranks() == 1 || endpoint_->allows_threads()) {
      ahead_is_unawaited_ = true;
      return ahead_.start();
    }
  } catch (const std::exception&) {
    ahead_is_unawaited_ = false;  // The system has no thread to spare.
  }
  run_here(description, ahead_body_);
}

void Group::wait_for_call_ahead() {
  const char* description = ahead_description_;
  if (description == nullptr || is_forked()) return;
  ahead_is_unawaited_ = false;
  wait_for(ahead_, description);
}

void Group::wait_for(const Task& task, std::string_view description) {
  while (!task.wait_for(interrupt_period)) {
    if (!failed_ && interrupted()) fail_for_interrupt(description);
  }
}

bool Group::interrupted() const {
  if (!interrupt_) return false;
  thread_local Clock::time_point last_asked;
  if (Clock::now() - last_asked < interrupt_period) return false;
  const bool answer = interrupt_();
  last_asked = Clock::now();
  return answer;
}

void Group::stop_if_interrupted(std::string_view description) const {
  if (interrupted()) detail::fail(ErrorCode::interrupted, "{} was interrupted", description);
}

FatalError Group::fail_for_interrupt(std::string_view description) {
  return fail_later(ErrorCode::interrupted,
                    fmt::format("{} was interrupted on rank {} ({})", description, peers_.rank(),
                                peers_.host_name(peers_.rank())));
}

void Group::refuse_if_started(std::string_view description) const {
  if (started_) reject("cannot run {} before the wait for {}", description, started_->description);
}

void Group::run_here(std::string_view description, FunctionRef<void(Call&)> body,
                     bool overlaps_caller) {
  refuse_if_forked(description);
  const std::lock_guard lock(mutex_);
  if (failure_) throw FatalError(*failure_);
  require_open(description);
  if (in_call_) reject("cannot run {} inside another collective call", description);
  if (endpoint_->is_finalized()) reject("cannot run {} after MPI_Finalize", description);

  in_call_ = true;
  Call call(*this, description, ++calls_, overlaps_caller);
  const auto ruin = [&](ErrorCode code, std::string_view cause) {
    call.abandon_buffers();
    if (!failure_) {
      fail(code, fmt::format("{} failed on rank {} ({}): {}", description, peers_.rank(),
                             peers_.host_name(peers_.rank()), cause));
    }
    timeline_.write_own_part();
    return *failure_;
  };
  try {
    const TraceScope traced(trace(), Trace::Kind::collective, description);
    if (log_.wants(LogLevel::debug)) log_.debug(fmt::format("call {}: {}", calls_, description));
    call.begin();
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

void Group::close(Farewell farewell, std::chrono::milliseconds patience,
                  FunctionRef<void(Call&)> last_step) noexcept {
  wait_for_call_ahead();
  if (started_) {
    caller_is_busy_ = false;
    started_->body->give_up();
    background_.wait();
  }
  const std::lock_guard lock(mutex_);
  is_closing_ = true;
  service_is_progress_ = patience >= timeout();
  call_limits_.timeout = std::min(timeout(), patience);
  const Clock::time_point give_up = Clock::now() + call_limits_.timeout;
  while (!closed_ && !closed_in_order_ && !failure_ && !endpoint_->is_finalized()) {
    try {
      run_here(farewell == Farewell::close ? closing_call : "the end of a group", [&](Call& call) {
        if (Clock::now() > give_up) detail::fail(ErrorCode::timeout, "other ranks went on");
        call.agree();
        last_step(call);
        all_are_closing_ = true;
        if (tenure_ != nullptr && farewell == Farewell::close) {
          tenure_->membership->wind_up();
          has_wound_up_ = true;
        }
        call.agree();  // No rank leaves before all expect it to.
        timeline_.write(call);
      });
      closed_in_order_ = true;
    } catch (const AgreedError&) {
      // The others now know that this rank is leaving, and will follow.
    } catch (const std::exception& error) {
      if (tenure_ == nullptr) log_.error(error.what());
      break;
    }
  }
  closed_ = true;
}

std::optional<FatalError> Group::failure() const {
  const std::lock_guard lock(cause_mutex_);
  return cause_;
}

void Group::disconnect() noexcept {
  if (watchdog_) watchdog_->stop();
  if (fabric_) fabric_->coders.stop();
  if (fabric_) fabric_->hosts.transport.reset();
  if (fabric_) fabric_->devices.transport.reset();
  endpoint_->close(std::exchange(closed_in_order_, false));
}

std::optional<std::string> Group::describe_loss() const {
  if (is_superseded()) return "the group has ended";
  const std::optional<Endpoint::Loss> loss = endpoint_->lost_peer();
  if (!loss || all_are_closing_) return std::nullopt;
  return fmt::format("rank {} has lost {}: {}", rank(), name_with_host(loss->rank), loss->cause);
}

FatalError Group::fail_later(ErrorCode code, const std::string& message) {
  return note_failure({code, message});
}

FatalError Group::settle(const FatalError& cause) const {
  const ErrorCode code = cause.code();
  if (code != ErrorCode::transport && code != ErrorCode::timeout && code != ErrorCode::rank_lost)
    tenure_->membership->leave(cause);
  // A group that ends for no fault of its own leaves the error to the members' verdict.
  const FatalError fault = code == ErrorCode::rank_lost ? FatalError(code, {}) : cause;
  return tenure_->membership->end(tenure_->epoch, fault, [&] { return interrupted(); });
}

FatalError Group::note_failure(const FatalError& cause) const {
  // A watchdog's group reports to the one that it watches.
  const bool settles = tenure_ != nullptr && tags_.steps == Tag::control && !failed_ && !closed_;
  const FatalError error = settles && !is_forked() ? settle(cause) : cause;
  const std::lock_guard lock(cause_mutex_);
  if (!cause_) cause_ = error;
  failed_ = true;
  if (watchdog_) watchdog_->give_up(*cause_);
  return *cause_;
}

void Group::require_member(bool strict, std::string_view action) const {
  if (is_outsider_)
    reject("cannot {}: this process is a newcomer, and has not joined its job yet", action);
  if (tenure_ != nullptr) tenure_->membership->confirm(strict, action);
}

void Group::abandon(std::shared_ptr<const void> memory) noexcept {
  if (tenure_ == nullptr) return detail::abandon(std::move(memory));
  const std::lock_guard lock(cause_mutex_);
  abandoned_.push_back(std::move(memory));
}

std::vector<std::shared_ptr<const void>> Group::take_abandoned() {
  const std::lock_guard lock(cause_mutex_);
  return std::exchange(abandoned_, {});
}

void Group::require_open(std::string_view action) const {
  if (closed_) reject("cannot run {}: the context has been destroyed", action);
  refuse_if_forked(action);
}

void Group::refuse_if_forked(std::string_view action) const {
  if (is_forked()) reject("cannot run {} in a process that was forked from its context's", action);
}

void Group::require_sound() const {
  if (failed()) throw note_failure({ErrorCode::rank_lost, "the group has ended"});
}

void Group::require_survivor() const {
  try {
    require_sound();
  } catch (const FatalError& error) {
    if (tenure_ == nullptr || error.code() != ErrorCode::rank_lost || tenure_->membership->is_out())
      throw;
  }
}

FatalError Group::fail(ErrorCode code, const std::string& message, bool tell_others) {
  if (!tell_others) failed_elsewhere_ = true;
  failure_ = fail_later(code, message);
  if (failed_elsewhere_ || tenure_ != nullptr) return *failure_;
  try {
    report_to_others(notices_, *failure_);
    if (watchdog_) watchdog_->warn_others(*failure_);
  } catch (const Error&) {
    // They will find out at their own deadlines.
  }
  return *failure_;
}

}  // namespace repliq::detail
