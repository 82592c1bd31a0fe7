#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <repliq/device.hpp>

#include "core/backoff.hpp"
#include "core/bucket_copy.hpp"
#include "core/byte_layout.hpp"
#include "core/combination.hpp"
#include "core/conversion.hpp"
#include "core/function_ref.hpp"
#include "core/step_format.hpp"
#include "core/unique_handle.hpp"
#include "device/driver_gate.hpp"
#include "device/event.hpp"
#include "device/queue.hpp"
#include "device/upstream.hpp"

namespace repliq::detail {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

/// The library's own streams on each device. They are apart so that they can overlap.
enum class Lane { upload, download, peer, background, flatten, unflatten, collective };

/// Gives digests once their queue has got past them, for as long as their pinned scratch lasts.
using DigestReader = std::function<std::vector<std::uint64_t>()>;

struct StepScratch {
  Bytes device;
  Bytes pinned;
};

/// One of the driver's allocations that make up a GPU's heap.
struct HeapPiece {
  const std::byte* start;
  std::size_t bytes;
};

/// A rank's devices, all of one kind. Any thread may call it, and it leaves the thread's current
/// CUDA device as it found it. Work on the host is done by the time a call returns.
class Backend {
 public:
  explicit Backend(std::vector<Device> devices) : devices_(std::move(devices)) {}
  virtual ~Backend() = default;

  const std::vector<Device>& devices() const noexcept { return devices_; }
  bool is_host() const noexcept { return devices_.front().is_host(); }
  /// The position of `device` in devices(). Throws if it is not there.
  std::size_t index_of(const Device& device) const {
    const auto index = static_cast<std::size_t>(device.index());
    if (index >= devices_.size() || devices_[index] != device) reject_foreign(device);
    return index;
  }

  /// The one that the calling thread pushed last, or else the first.
  const Device& current_device() const noexcept {
    return devices_.size() == 1 ? devices_.front() : chosen_device();
  }
  void push_current_device(std::size_t index) const;
  void pop_current_device() const noexcept;

  /// A `direct` upstream makes one allocation of the exact size for each request, for sanitizers.
  virtual std::unique_ptr<Upstream> device_memory(Device device, bool direct) = 0;
  /// Host memory that devices can copy to and from while the host carries on.
  virtual std::unique_ptr<Upstream> pinned_memory(bool direct) = 0;
  /// Whether its devices can use host memory that they did not allocate, at the host's address.
  virtual bool can_pin_pages() const { return true; }
  /// Lets kernels use `pages` while the result lives. No copy may span the pages of two calls.
  /// Throws OutOfMemory.
  virtual std::shared_ptr<void> pin_pages(Bytes /*pages*/) { return nullptr; }

  virtual Queue queue(Device device, Lane lane) const = 0;
  /// Whether all work on `queue` is known to be done.
  virtual bool idle(Queue queue) = 0;
  /// Whether work on `queue` would go into a CUDA graph, to run at times that we cannot know.
  virtual bool capturing(Queue queue) noexcept = 0;
  /// Throws if it would. So do record and order_after.
  void refuse_capture(Queue queue);
  /// Happens once the work now on `queue` is done.
  virtual Event record(Queue queue) = 0;
  /// Happens once the work now on all of a device's streams is done, those that have been destroyed
  /// included. It spoils any graph capture there, so it is only for streams that may have gone.
  virtual Event record_all(Device /*device*/) { return nullptr; }
  /// Makes later work on `queue` wait for `event`, which must not be open-ended.
  virtual void order_after(Queue queue, const Event& event) = 0;

  /// Host memory on either side must be pinned.
  virtual void copy(std::byte* target, Device target_device, ConstBytes source,
                    Device source_device, Queue queue) = 0;
  /// Packs a strided array into `target`. Both are on the queue's device.
  virtual void gather(Bytes target, const std::byte* source, const ByteLayout& layout,
                      Queue queue) = 0;
  /// The reverse.
  virtual void scatter(std::byte* target, const ByteLayout& layout, ConstBytes source,
                       Queue queue) = 0;
  /// Repeats `pattern` over the `bytes` of a strided array.
  virtual void fill(std::byte* target, const ByteLayout& layout, std::size_t bytes,
                    std::uint64_t pattern, Queue queue) = 0;
  virtual void convert(const Conversion& conversion, Queue queue) = 0;
  /// On a GPU it has one target, and no more sources than a rank may have devices.
  virtual void combine(const Combination& job, Queue queue) = 0;
  /// Only for GPUs, where a launch for each array would cost more than its copy.
  virtual void copy_bucket(const BucketCopy& /*job*/, Queue /*queue*/) {}
  /// The scratch memory, on the device and pinned, that digest needs for `bytes` in `runs`.
  virtual std::size_t digest_scratch_bytes(std::size_t bytes, std::size_t runs) const = 0;
  /// Queues the digest of each of `runs`, which lie on the queue's device, aligned to 16 bytes.
  virtual DigestReader digest(std::span<const ConstBytes> runs, Bytes scratch, Bytes pinned_scratch,
                              Queue queue) = 0;

  // These three are only for GPUs. The last two block, and the delta lies in pinned memory.

  /// The scratch memory that either needs, on the device and pinned.
  virtual std::pair<std::size_t, std::size_t> step_scratch_bytes(const StepJob& /*job*/) const {
    return {};
  }
  virtual CodingResult encode_steps(const StepJob& /*job*/, Bytes /*delta*/,
                                    const StepScratch& /*scratch*/, Queue /*queue*/) {
    return {};
  }
  /// Returns the digest of the values that it wrote, unless it found the delta damaged.
  virtual std::optional<std::uint64_t> decode_steps(const StepJob& /*job*/, ConstBytes /*delta*/,
                                                    const StepScratch& /*scratch*/,
                                                    Queue /*queue*/) {
    return std::nullopt;
  }

  // These three let another process on the node read a GPU's heap. Each throws where it cannot.

  /// The piece that has `address`.
  virtual HeapPiece piece_at(Device device, const std::byte* address);
  virtual Descriptor export_piece(Device device, const HeapPiece& piece);
  /// Maps exported pieces of those `sizes` one after the other, for `device`.
  virtual std::shared_ptr<std::byte> import_pieces(Device device,
                                                   std::span<const std::uint64_t> sizes,
                                                   FunctionRef<Descriptor()> next_piece);

  /// Makes a GPU the thread's current CUDA device, and returns the one that was.
  virtual int activate(int ordinal) = 0;

  DriverGate& driver_gate() const noexcept { return *gate_; }

 protected:
  const std::shared_ptr<DriverGate>& shared_gate() const noexcept { return gate_; }

 private:
  const Device& chosen_device() const noexcept;
  [[noreturn]] void reject_foreign(Device device) const;

  std::vector<Device> devices_;
  std::shared_ptr<DriverGate> gate_ = std::make_shared<DriverGate>();
};

/// As Backend::record, for destructors.
Event record_or_never(Backend& backend, Queue queue) noexcept;

/// For the handler of an aborted collective's exception. Its queued work may still write the
/// caller's arrays, and so this waits for that. After a timeout or an interrupt it waits only a
/// moment, as that work may lie behind some that never ends.
void let_gpus_settle(Backend& backend, Clock::duration patience) noexcept;

}  // namespace repliq::detail
