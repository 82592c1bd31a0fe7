#pragma once

#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include <repliq/export.hpp>
#include <repliq/report.hpp>
#include <repliq/working_copy.hpp>

// Collective calls on working copies. Each rank makes one call, with one working copy for each of
// its devices. All have the same names in the same order, with the same ties, dtypes and shapes.
// An empty list has no context through which to tell the others, and is an error on its rank alone.
namespace repliq {

namespace detail {
class Reductions;
}  // namespace detail

struct Contribution {
  WorkingCopy copy;
  /// Such as the size of its batch. At zero its values are ignored, and it still gets the result.
  double weight = 1;
  /// On a GPU, the call comes after the work that is on it, and before the work that follows.
  Stream stream{};
};

/// A parameter that takes a vector, an array or a list in braces, and copies none of them.
class Contributions : public std::span<const Contribution> {
 public:
  using span::span;
  Contributions(std::initializer_list<Contribution> list) : span(list.begin(), list.size()) {}
};

/// Replaces each array by the weighted mean, or sum, over every device of the job. Integers are
/// added exactly, and rounded once, to nearest even. A dtype with no arithmetic, such as bool or
/// fp8, and a sum of integers that overflows, are errors. All replicas get the same bits. An
/// AgreedError has changed nothing. A FatalError may leave the working copies invalid.
///
/// On GPUs it may return once the work is queued on the streams. If that work then fails, the next
/// collective call, commit or Context::synchronize throws the FatalError.
REPLIQ_API void average(Contributions contributions);
REPLIQ_API void sum(Contributions contributions);
/// For a rank with one device.
inline void average(const WorkingCopy& copy, double weight = 1, Stream stream = {}) {
  average({Contribution{copy, weight, stream}});
}
inline void sum(const WorkingCopy& copy, double weight = 1, Stream stream = {}) {
  sum({Contribution{copy, weight, stream}});
}

/// Gives every array, of any dtype, the bits that it has on the first device of `root`. It needs no
/// store, and a few buckets of memory. Weights are ignored. Otherwise it is as average is.
REPLIQ_API void broadcast(Contributions contributions, int root = 0);
inline void broadcast(const WorkingCopy& copy, int root = 0, Stream stream = {}) {
  broadcast({Contribution{copy, 1, stream}}, root);
}

/// An average or a sum that another thread runs, from the last array to the first, as they become
/// ready. Until wait, other collective calls on the context throw.
class REPLIQ_API Reduction {
 public:
  Reduction(Reduction&&) noexcept = default;
  /// Without wait, every rank gets an AgreedError, and its working copies are left invalid. So they
  /// are after a sum of integers that overflows.
  ~Reduction();

  /// Says that the array is final, on `device` or else on all of the rank's, once the work now on
  /// its contribution's stream is done. Leave it alone until wait. A tied array is ready when
  /// all its names are. Any thread may call it.
  void ready(std::string_view name);
  void ready(std::string_view name, Device device);
  /// Says so of the rest, and then ends as average does.
  void wait();

 private:
  friend struct detail::Access;
  explicit Reduction(std::shared_ptr<detail::Reductions> running) : running_(std::move(running)) {}
  detail::Reductions& running() const;

  std::shared_ptr<detail::Reductions> running_;
};

/// A job of several ranks needs MPI_THREAD_MULTIPLE for these.
[[nodiscard]] REPLIQ_API Reduction start_average(Contributions contributions);
[[nodiscard]] REPLIQ_API Reduction start_sum(Contributions contributions);

/// Hashes every array of every dtype, and names those that differ from most replicas or, in a tie,
/// from the first. The digest is that of a store with the same arrays. Weights are ignored.
REPLIQ_API VerifyReport verify(Contributions contributions);
inline VerifyReport verify(const WorkingCopy& copy, Stream stream = {}) {
  return verify({Contribution{copy, 1, stream}});
}

}  // namespace repliq
