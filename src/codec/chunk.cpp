#include "codec/chunk.hpp"

#include <algorithm>
#include <mutex>

#include "codec/planes.hpp"
#include "codec/sample.hpp"
#include "device/host/kernels.hpp"
#include "memory/batch_copy.hpp"
#include "memory/staging.hpp"

namespace repliq::detail {
namespace {

/// A code that keeps more than this share of a chunk is not worth its time.
constexpr double largest_share = 0.97;
/// Nor is it worth looking for planes that beat steps which keep less than this.
constexpr double small_share = 0.125;

ElementType type_of(const Chunk& chunk) {
  return chunk.bytes.size() % chunk.type.bytes == 0 ? chunk.type : ElementType{};
}

Queue queue_of(Pools& pools, const Chunk& chunk) {
  return pools.backend().queue(chunk.device, Lane::background);
}

/// The share of their size that the values would keep as steps, judged by a sample.
double estimate_steps(const StepJob& job) {
  const Sample now({job.values, job.bytes});
  const Sample old({job.base, job.bytes});
  return with_width(job.type, [&]<class Element>(Element) {
    const StepRule<WordFor<Element>> rule(job.type, {});
    const std::size_t count = now.bytes().size() / sizeof(Element);
    std::size_t bits = 0;
    for (std::size_t at = 0; at < count; ++at) {
      const auto step = rule.step(reinterpret_cast<const Element*>(old.bytes().data())[at],
                                  reinterpret_cast<const Element*>(now.bytes().data())[at]);
      // Its position and its length take about two bits.
      bits += bit_length(step) + (2 & mask_if<unsigned>(step != 0));
    }
    return static_cast<double>(bits) / static_cast<double>(8 * now.bytes().size());
  });
}

/// Steps on a GPU, with the memory that they need there. Only one chunk has that at a time.
class GpuSteps {
 public:
  GpuSteps(Pools& pools, const Chunk& chunk)
      : pools_(pools),
        chunk_(chunk),
        queue_(queue_of(pools, chunk)),
        job_{type_of(chunk), chunk.bytes.size(), chunk.bytes.data(), chunk.base.start.get()} {
    const auto [on_device, pinned] = pools.backend().step_scratch_bytes(job_);
    on_device_ = pools.on(chunk.device).allocate(on_device);
    pinned_ = pools.pinned().allocate(pinned);
  }
  /// After a failure too, nothing is left that could use the caller's memory.
  ~GpuSteps() {
    if (std::uncaught_exceptions() == 0) return;
    try {
      wait(pools_.backend().record(queue_));
    } catch (const std::exception&) {
      for (Block* block : {&on_device_, &pinned_, &base_}) block->hold_until(never());
    }
  }
  GpuSteps(const GpuSteps&) = delete;
  GpuSteps& operator=(const GpuSteps&) = delete;

  CodingResult encode(Bytes out) {
    if (chunk_.base.device != chunk_.device) {
      base_ = pools_.on(chunk_.device).allocate(job_.bytes);
      bring_base_to(base_.data());
    }
    return pools_.backend().encode_steps(job_, out, {on_device_.bytes(), pinned_.bytes()}, queue_);
  }
  std::optional<std::uint64_t> decode(ConstBytes delta) {
    // Damaged steps are refused before any launch, and must not leave the base's copy queued.
    if (!for_each_block(job_, delta.data(), delta.size(), [](auto...) {})) return std::nullopt;
    if (chunk_.base.device != chunk_.device) bring_base_to(job_.values);
    return pools_.backend().decode_steps(job_, delta, {on_device_.bytes(), pinned_.bytes()},
                                         queue_);
  }

 private:
  void bring_base_to(std::byte* place) {
    const Bytes base(const_cast<std::byte*>(std::exchange(job_.base, place)), job_.bytes);
    if (!chunk_.base.device.is_host())
      return pools_.backend().copy(place, chunk_.device, base, chunk_.base.device, queue_);
    BatchCopy copy(pools_, BatchCopy::Direction::unpack);
    copy.add(place, copy.on_host(base));
    copy.launch(queue_);
  }

  static inline std::mutex turns;

  const std::lock_guard<std::mutex> turn_{turns};
  Pools& pools_;
  const Chunk& chunk_;
  const Queue queue_;
  StepJob job_;
  Block on_device_;
  Block pinned_;
  Block base_;
};

ChunkHeader header_for(const Chunk& chunk, Coding coding, const CodingResult& result) {
  if (result.bytes == 0) return {chunk.bytes.size()};
  return {result.bytes, result.digest, coding};
}

ChunkHeader encode_on_host(const Chunk& chunk, Bytes out) {
  const StepJob job{type_of(chunk), chunk.bytes.size(), chunk.bytes.data(), chunk.base.start.get()};
  const double steps = job.base != nullptr ? estimate_steps(job) : 1;
  const double planes = steps > small_share ? estimate_planes(job.type, chunk.bytes) : 1;
  if (std::min(steps, planes) > largest_share) return {chunk.bytes.size()};
  if (steps <= planes) return header_for(chunk, Coding::steps, encode_steps_on_host(job, out));
  return header_for(chunk, Coding::planes, encode_planes(job.type, chunk.bytes, out));
}

/// Planes are coded on the host, since most of their bytes must go there anyway.
ChunkHeader encode_on_gpu(Pools& pools, const Chunk& chunk, Bytes out) {
  const ChunkHeader steps = header_for(
      chunk, Coding::steps, chunk.base.start ? GpuSteps(pools, chunk).encode(out) : CodingResult{});
  const double share = static_cast<double>(steps.bytes) / static_cast<double>(chunk.bytes.size());
  if (share <= small_share) return steps;

  PinnedSlot slot(pools, chunk.bytes.size());
  const auto download = [&](std::size_t bytes) {
    const ConstBytes values = slot.download(chunk.bytes.first(bytes), queue_of(pools, chunk));
    slot.wait_until_idle();
    return values;
  };
  const double planes =
      estimate_planes(type_of(chunk), download(std::min(chunk.bytes.size(), 128 * kib)));
  if (planes > std::min(share, largest_share)) return steps;
  return header_for(chunk, Coding::planes,
                    encode_planes(type_of(chunk), download(chunk.bytes.size()), out));
}

std::optional<std::uint64_t> decode_and_digest(Pools& pools, const Chunk& chunk, Coding coding,
                                               ConstBytes payload) {
  if (coding == Coding::steps && chunk.base.start) {
    if (!chunk.device.is_host()) return GpuSteps(pools, chunk).decode(payload);
    return decode_steps_on_host(
        {type_of(chunk), chunk.bytes.size(), chunk.bytes.data(), chunk.base.start.get()}, payload);
  }
  if (coding != Coding::planes) return std::nullopt;
  if (chunk.device.is_host()) return decode_planes(type_of(chunk), payload, chunk.bytes);
  PinnedSlot slot(pools, chunk.bytes.size());
  const auto digest = decode_planes(type_of(chunk), payload, slot.room_for(chunk.bytes));
  slot.upload(chunk.bytes, queue_of(pools, chunk));
  slot.wait_until_idle();
  return digest;
}

}  // namespace

ChunkHeader encode_chunk(Pools& pools, const Chunk& chunk, Bytes out) {
  out =
      out.first(static_cast<std::size_t>(largest_share * static_cast<double>(chunk.bytes.size())));
  return chunk.device.is_host() ? encode_on_host(chunk, out) : encode_on_gpu(pools, chunk, out);
}

bool decode_chunk(Pools& pools, const Chunk& chunk, const ChunkHeader& header, ConstBytes payload) {
  return decode_and_digest(pools, chunk, header.coding, payload) == header.digest;
}

}  // namespace repliq::detail
