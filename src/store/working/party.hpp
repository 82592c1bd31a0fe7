#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <repliq/average.hpp>

#include "store/working/buckets.hpp"
#include "store/working/state.hpp"

namespace repliq::detail {

/// Throws if there is no contribution, and so no context in which to tell the others.
const std::shared_ptr<Runtime>& runtime_of(std::span<const Contribution> contributions);

/// One rank's working copies in a collective call, and which of their arrays may be read yet.
class Party {
 public:
  struct Member {
    std::shared_ptr<WorkingState> copy;
    double weight = 0;
    Stream stream{};
    /// Null until `all_ready`.
    Event after_all = nullptr;
    bool all_ready = false;
    /// Those of tied arrays.
    std::vector<const std::string*> marked_names{};
    /// For each buffer, once a name is marked. Empty until all its names are.
    std::vector<std::optional<Event>> after{};
  };

  explicit Party(Runtime& runtime) : runtime_(runtime) {}

  void assemble(std::span<const Contribution> contributions);
  /// Lets go of the working copies, and keeps its lists.
  void disband() noexcept;

  Runtime& runtime() const noexcept { return runtime_; }
  /// In the order of their devices.
  const std::vector<Member>& members() const noexcept { return members_; }
  /// Throws unless there is one valid working copy for each device.
  void check() const;
  /// Collective, for when not every description has the `model` hash. Throws an AgreedError.
  void report_difference(Call& call, std::uint64_t model) const;
  std::string name_arrays_in(const Bucket& bucket) const;

  // Any thread may call these.
  void mark_ready(std::string_view name, std::optional<Device> device);
  void mark_all_ready();
  /// Says that what is not ready never will be, and may be taken as it is.
  void abandon() noexcept;
  bool abandoned() const;
  bool is_ready(const Bucket& bucket) const;
  /// The name of the last array that is not, or null.
  const std::string* last_unready() const;
  /// Once it is: makes `queue` wait for the work on that member's part of it.
  void follow(std::size_t member, const Bucket& bucket, Queue queue) const;

 private:
  Runtime& runtime_;
  mutable std::mutex mutex_;
  std::vector<Member> members_;
  bool abandoned_ = false;
};

}  // namespace repliq::detail
