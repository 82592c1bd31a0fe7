#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include <repliq/error.hpp>
#include <repliq/options.hpp>

#include "core/function_ref.hpp"
#include "core/launch.hpp"
#include "net/endpoint.hpp"

namespace repliq::detail {

/// A process's place in a job that outlives lost ranks. A thread of its own exchanges heartbeats
/// with the others and runs the Agreement, however busy the program is. Each epoch of that has one
/// group, with an endpoint of its own. Thread-safe.
class Membership {
 public:
  virtual ~Membership() = default;

  /// Collective. Ends the epoch that last had an endpoint, and returns one for the newest, once
  /// every member has asked for it. Throws if this process is out of the job, or at the deadline.
  virtual std::unique_ptr<Endpoint> next_endpoint() = 0;
  virtual bool has_ended(std::uint64_t epoch) const noexcept = 0;
  /// Ends that epoch because of `fault`, unless it has ended. Waits for the next view, and returns
  /// the error that every member gets for the epoch's group.
  virtual FatalError end(std::uint64_t epoch, const FatalError& fault,
                         FunctionRef<bool()> interrupted) = 0;

  /// Counts a step that all members have reached in that epoch, unless the epoch is ending.
  virtual bool count_step(std::uint64_t epoch) = 0;
  /// How many steps the job has committed. It is 0 for a process that is out of it.
  virtual std::uint64_t steps() const = 0;
  /// Whether any have called next_endpoint.
  virtual bool has_applicants() const = 0;

  /// As Context has them. An applicant may ask once, before next_endpoint.
  virtual std::vector<Message> ask_members(const Message& question) = 0;
  virtual std::map<std::uint64_t, Message> questions() const = 0;
  virtual void answer(std::uint64_t applicant, Message text) = 0;
  virtual std::string own_host() const = 0;

  virtual bool is_out() const = 0;
  /// Throws unless a majority still had this process in the job: at some time after this call
  /// began, or unless it is `strict`, too lately for silence to have changed that. A forked child
  /// may call this, and nothing else.
  virtual void confirm(bool strict, std::string_view action) = 0;

  /// All members are closing. No newcomer finds the job from now on, and no departure is a loss.
  virtual void wind_up() noexcept = 0;
  /// The others go on without this process, whose groups fail with `cause`.
  virtual void leave(const FatalError& cause) noexcept = 0;
};

/// What ties an endpoint's group to a Membership.
struct Tenure {
  std::shared_ptr<Membership> membership;
  std::uint64_t epoch = 0;
  /// How many steps the job had committed when the epoch began.
  std::uint64_t steps = 0;

  bool has_ended() const noexcept { return membership->has_ended(epoch); }
};

/// Starts a job with the other ranks of `launch`. Returns null if the job is running already.
std::shared_ptr<Membership> found_job(const Launch& launch, const Options& options);
/// Finds the running job, as an applicant. Throws if nobody answers in time.
std::shared_ptr<Membership> apply_to_job(const Launch& launch, const Options& options);

}  // namespace repliq::detail
