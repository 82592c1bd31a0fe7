#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <initializer_list>
#include <memory>
#include <span>

#include <repliq/allocator.hpp>
#include <repliq/array.hpp>
#include <repliq/device.hpp>
#include <repliq/export.hpp>

namespace repliq {

namespace detail {
struct LocalState;
struct Settings;
}  // namespace detail

enum class MemoryKind : std::uint8_t {
  device,
  host,
  pinned,  ///< Host memory that a GPU copies to and from directly. Without a GPU, ordinary memory.
};

enum class Order : std::uint8_t { row_major, column_major };

struct ArrayOptions {
  bool zeroed = false;
  MemoryKind kind = MemoryKind::device;
  Order order = Order::row_major;
};

enum class Direction : std::uint8_t {
  host_to_host,
  host_to_device,
  device_to_host,
  device_to_device,
};

/// The copies that went one way. Those within one GPU are only queued, and so are not measured.
struct Bandwidth {
  std::uint64_t copies = 0;
  std::uint64_t bytes = 0;
  std::chrono::nanoseconds time{};

  double bytes_per_second() const noexcept {
    return time.count() > 0 ? 1e9 * static_cast<double>(bytes) / static_cast<double>(time.count())
                            : 0;
  }
};

/// When idle cached memory goes back to the system unasked. By default it never does.
struct ReclaimPolicy {
  /// On every Nth call of reclaim_occasionally...
  std::uint64_t every = 0;
  /// ...if the last reclaim was longer ago than this.
  std::chrono::milliseconds window{100};
  /// And this often, from a background thread.
  std::chrono::milliseconds period{0};

  friend bool operator==(const ReclaimPolicy&, const ReclaimPolicy&) = default;
};

/// Where all the sub-tensors of an array lie. They share one shape.
struct SubTensors {
  Shape shape;
  Strides strides;
  /// One I64 for each, in elements from the array's first. Read-only, and in host memory.
  Array offsets;
  /// The same on the array's device, for kernels.
  Array device_offsets;
};

struct SubTensorOptions {
  /// Whether the dimensions that are not kept stay in the shape, with extent 1.
  bool keep_unit_dims = false;
};

struct SubTensorCacheStats {
  std::size_t entries = 0;
  std::size_t bytes = 0;
  std::uint64_t hits = 0;
  std::uint64_t misses = 0;
};

/// A context's memory. Any thread may use it, and no call is collective.
///
/// A call on a GPU's arrays takes a stream of that GPU, and comes after the work queued on it.
class REPLIQ_API MemoryManager {
 public:
  ~MemoryManager();

  /// A writable array, outside any workspace, on `device`, which is `Device{}` for the host. On a
  /// GPU it is ready for work queued on `stream`. When its last handle goes, the memory is reused
  /// after the work then queued there, so the stream must outlive it. Throws OutOfMemory.
  Array allocate(DType dtype, const Shape& shape, Device device, Stream stream = {},
                 const ArrayOptions& options = {});
  /// Keeps the array's memory from reuse until the work now queued on another stream is done. Call
  /// it after queueing that work. The stream belongs to `device`, or else to the array's GPU, or
  /// for host memory to the GPU that it was allocated for or the current one.
  void record_use(const Array& array, Stream stream);
  void record_use(const Array& array, Device device, Stream stream);
  /// Frees arrays from allocate and clone now, which makes all their handles invalid. It skips
  /// views, and all other arrays. Returns the bytes that it freed.
  std::size_t collect(std::span<const Array> arrays);
  std::size_t collect(std::initializer_list<Array> arrays) { return collect(std::span(arrays)); }

  /// Copies values between arrays of one dtype and shape, with any strides and overlap. Within one
  /// GPU the copy is only queued; any other is done on return. The stream belongs to the source's
  /// GPU, or else to the target's.
  void copy(const Array& target, const Array& source, Stream stream = {});
  /// A contiguous, writable copy of `source` on `device`, which is `Device{}` for the host.
  Array clone(const Array& source, Device device, Stream stream = {});
  /// As copy, on one device, between bool, integers, F16, BF16, F32 and F64. Floats round to
  /// nearest even, and saturate in an integer; integers wrap.
  void convert(const Array& target, const Array& source, Stream stream = {});
  /// Sets every element. Throws if an integer cannot hold `value`. Dtypes that convert does not
  /// know can only have their bytes zeroed.
  void fill(const Array& target, double value, Stream stream = {});

  /// A 64-bit hash of each array's values, which is the same on every device and for any strides.
  /// It tells accidents apart, and is not cryptographic. It waits for the work on `stream`.
  std::vector<std::uint64_t> digests(std::span<const Array> arrays, Stream stream = {});
  /// Faster hashes, to tell whether arrays have changed: they differ from one kind of device to
  /// another. A GPU's arrays are read by work on `stream`, for which only the result waits, and a
  /// host's at once by that many `threads`.
  std::shared_future<std::vector<std::uint64_t>> checksums(std::span<const Array> arrays,
                                                           Stream stream = {},
                                                           std::size_t threads = 1);

  /// The offsets of every Array::sub_tensor along `kept`, from the cache of the array's device.
  /// `stream` is the one that will read them there, and must outlive them.
  SubTensors sub_tensors(const Array& array, const Dims& kept, Stream stream = {},
                         const SubTensorOptions& options = {});
  SubTensorCacheStats sub_tensor_cache_stats(Device device) const;
  void purge_sub_tensors();

  /// A device's allocator holds its replicas too, if it is a GPU.
  Allocator allocator(Device device, MemoryKind kind = MemoryKind::device) const;
  MemoryStats stats(Device device) const { return allocator(device).stats(); }
  /// The allocator of the host replicas that this rank holds for its node.
  MemoryStats host_replica_stats() const;
  /// Copies by this manager and by workspaces, counted on the GPU that they involve, if any.
  Bandwidth bandwidth(Device device, Direction direction) const;
  void reset_bandwidth();

  /// Gives idle cached memory back to the system, except what was preallocated.
  void reclaim();
  /// For a loop to call on each pass. Reclaims if the policy says so, and says whether it did.
  bool reclaim_occasionally();
  /// The mean time between the last 100 such calls. Zero until there have been two.
  std::chrono::nanoseconds average_loop_time() const;
  ReclaimPolicy reclaim_policy() const;
  void set_reclaim_policy(const ReclaimPolicy& policy);
  /// As reclaim, with preallocated memory, closed workspaces' buffers and the sub-tensor caches.
  void purge();

 private:
  friend struct detail::LocalState;
  MemoryManager(std::shared_ptr<detail::Pools> pools, const detail::Settings& settings);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace repliq
