#pragma once

#include <memory>
#include <utility>

#include <repliq/average.hpp>
#include <repliq/export.hpp>

namespace repliq {

namespace detail {
class MulticastState;
}  // namespace detail

/// What one rank does in a multicast.
enum class MulticastRole {
  source,    ///< It has the same bits as every other source, and sends a share of them.
  target,    ///< All its devices get them.
  bystander  ///< Its arrays are neither read nor written.
};

/// Collective, on working copies that are alike as for an average. Gives the targets the bits of
/// every array, straight from the first devices of all the sources at once. It needs no store and a
/// few buckets of memory, and returns when the targets have them. Weights are ignored.
///
/// Only targets are written, so a FatalError leaves the others' working copies as they were. A
/// target's are then invalid, until a multicast succeeds.
REPLIQ_API void multicast(Contributions contributions, MulticastRole role);
inline void multicast(const WorkingCopy& copy, MulticastRole role, Stream stream = {}) {
  multicast({Contribution{copy, 1, stream}}, role);
}

/// A multicast whose payload another thread moves. Until wait, a source may only read its arrays,
/// and a target must leave them alone. Later collective calls run after it.
class REPLIQ_API Multicast {
 public:
  Multicast(Multicast&&) noexcept = default;
  /// Waits too, and leaves a failure for the next collective call to throw.
  ~Multicast();

  /// Can only throw a FatalError. Any thread may call it, at any time and more than once.
  void wait();

 private:
  friend struct detail::Access;
  explicit Multicast(std::shared_ptr<detail::MulticastState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::MulticastState> state_;
};

/// Returns once the ranks have agreed on it. Without MPI_THREAD_MULTIPLE, it is over by then.
[[nodiscard]] REPLIQ_API Multicast start_multicast(Contributions contributions, MulticastRole role);
[[nodiscard]] inline Multicast start_multicast(const WorkingCopy& copy, MulticastRole role,
                                               Stream stream = {}) {
  return start_multicast({Contribution{copy, 1, stream}}, role);
}

}  // namespace repliq
