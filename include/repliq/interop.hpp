#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include <mpi.h>

#include <repliq/array.hpp>
#include <repliq/context.hpp>
#include <repliq/export.hpp>

// For code that shares arrays and ranks with another library or language, as the Python package
// does. The calls that take a context also work once it has closed.
namespace repliq {

namespace detail {
class Completion;
}  // namespace detail

/// The end of the work that a stream had when the mark was made. By default there is none.
class REPLIQ_API Mark {
 public:
  Mark() = default;
  Mark(const Context& context, Device device, Stream stream);
  void wait() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<const detail::Completion> event_;
};

/// Puts later work on `stream` after `written`, and after that on the stream that owns the array.
REPLIQ_API void order_after_writes(const Context& context, const Array& array, const Mark& written,
                                   Stream stream);

/// Makes a `borrowed` array keep the `owner` of its memory, for as long as there are views of it or
/// repliq has GPU work queued on it. Otherwise another allocator could reuse it under that work.
REPLIQ_API Array adopt(Array borrowed, std::shared_ptr<const void> owner);
/// Lets go, on this thread, of the owners that were kept only for GPU work which has ended since.
REPLIQ_API void release_adopted() noexcept;

struct ExportOptions {
  /// Where the consumer will use a GPU's array. Without one, it sees to the order itself.
  std::optional<Stream> stream{};
  /// Whether that stream is known to last as long as the process.
  bool stream_lasts = false;
  Mark written{};
  bool to_host = false;
  /// By default a GPU's replica is copied, since a consumer may write to it, and a host's is mapped
  /// copy-on-write if the context has `mappable_replicas`.
  std::optional<bool> copy{};
  /// Whether the consumer can be told that an array is read-only.
  bool knows_read_only = true;
};

struct ExportedArray {
  /// The dtype, shape, strides and device.
  Array array;
  /// Where the consumer finds the values, which stay valid while `lease` lives.
  const void* data;
  bool read_only;
  bool is_copy;
  std::shared_ptr<const void> lease;
};

/// Gives an array to a consumer that may keep it, and write to it whatever it is told. Returns none
/// if `copy` is false, and only a copy could protect the replica.
REPLIQ_API std::optional<ExportedArray> export_array(const Context& context, const Array& array,
                                                     const ExportOptions& options = {});

/// Whether a context with these options, and no communicator, would take its ranks from MPI.
REPLIQ_API bool leaves_ranks_to_mpi(const Options& options);
/// For how long it would wait for its ranks over TCP, for an all-gather to keep to as well.
REPLIQ_API std::chrono::milliseconds start_timeout_of(Options options);
/// For a handle such as mpi4py's. Throws if that is of another MPI library.
REPLIQ_API MPI_Comm communicator_from_fortran(MPI_Fint handle);
/// Keeps repliq from calling MPI_Finalize at exit, which would wait for ranks that may never come.
REPLIQ_API void skip_mpi_finalize() noexcept;

}  // namespace repliq
