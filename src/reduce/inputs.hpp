#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <repliq/average.hpp>

#include "working/buckets.hpp"
#include "working/state.hpp"

namespace repliq::detail {

/// One rank's working copies in a collective call, and which of their arrays may be read yet.
class ReductionInputs {
 public:
  struct Member {
    std::shared_ptr<WorkingState> copy;
    double weight = 0;
    Stream stream{};
    /// The end of the work on all its arrays. Null until `all_ready`.
    Event after_all = nullptr;
    bool all_ready = false;
    /// The names of tied arrays that have been marked ready.
    std::vector<const std::string*> marked_names{};
    /// For each buffer, whether all its names have been. The list is empty until the first mark.
    std::vector<bool> marked{};
    /// For each of the first buckets, whose buffers are all marked, the end of the work on them.
    std::vector<Event> after{};
    /// How many buffers of the next bucket are known to be marked.
    std::size_t marked_in_next = 0;
  };

  explicit ReductionInputs(LocalState& local) : local_(local) {}

  void assemble(std::span<const Contribution> contributions);
  /// Gives the other devices a weight of zero.
  void weigh_first_device_alone(double weight) noexcept {
    for (Member& member : members_) member.weight = std::exchange(weight, 0);
  }
  /// Lets go of the working copies, and keeps its lists.
  void release() noexcept;

  LocalState& local() const noexcept { return local_; }
  /// In the order of their devices.
  const std::vector<Member>& members() const noexcept { return members_; }
  /// Throws unless there is one working copy for each device, which is valid if it `is_read`.
  void check(bool is_read = true) const;
  /// Collective, for when not every description has the `model` hash. Throws an AgreedError.
  void report_difference(Call& call, std::uint64_t model) const;
  std::string name_arrays_in(const Bucket& bucket) const;

  // Any thread may call these.
  /// Until this says which buckets marks can start, none starts before all are ready.
  void start_on_marks(std::span<const Bucket> buckets);
  void mark_ready(std::string_view name, std::optional<Device> device);
  void mark_all_ready();
  /// Says that what is not ready never will be, and may be taken as it is.
  void abandon() noexcept;
  bool abandoned() const;
  bool is_ready(const Bucket& bucket) const;
  /// The name of the last array that is not ready yet, or null.
  const std::string* last_unready() const;
  /// For each member, the end of the work on all of its arrays that are ready.
  std::vector<Event> ends_of_work() const;
  /// Makes `queue` wait for the work on that member's part of a bucket that is ready.
  void follow(std::size_t member, const Bucket& bucket, Queue queue) const;

 private:
  /// Records one event for the buckets that the member's marks have completed, if there are any.
  void advance(Member& member) const;

  LocalState& local_;
  mutable std::mutex mutex_;
  std::vector<Member> members_;
  std::span<const Bucket> early_buckets_;
  bool abandoned_ = false;
};

}  // namespace repliq::detail
