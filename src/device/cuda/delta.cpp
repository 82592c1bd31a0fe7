#include "core/units.hpp"
#include "device/cuda/delta_bodies.hpp"
#include "device/cuda/kernels.hpp"
#include "device/cuda/runtime.hpp"

namespace repliq::detail {
namespace {

/// One delta's passes. The host adds up the codes, which are 1/256 of the elements at most, and so
/// learns early of a delta that is too large.
class DeltaPasses {
 public:
  DeltaPasses(const std::byte* values, const std::byte* base, DeltaShape shape,
              const DeltaScratch& scratch, cudaStream_t stream)
      : offsets_(reinterpret_cast<std::uint32_t*>(scratch.pinned.data())), stream_(stream) {
    auto* masks = reinterpret_cast<std::uint32_t*>(scratch.device.data());
    std::uint32_t* offsets = masks + 8 * shape.tiles();
    args_ = {{},
             shape,
             const_cast<std::byte*>(values),
             base,
             masks,
             offsets,
             reinterpret_cast<std::byte*>(offsets + shape.tiles())};
  }

  std::byte* delta() const { return args_.delta; }
  void run(DeltaArgs::Pass pass) {
    args_.pass = pass;
    launch_kernel(delta_entry(), ceil_div(args_.threads(), threads_per_block), &args_, stream_);
  }
  void copy(const void* target, const void* source, std::size_t bytes) const {
    check(cudaMemcpyAsync(const_cast<void*>(target), source, bytes, cudaMemcpyDefault, stream_),
          "cudaMemcpyAsync");
  }
  void finish() const { check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize"); }

  /// Returns the size of the delta that has these codes.
  std::size_t lay_out(const std::byte* codes) const {
    std::size_t used = args_.shape.tiles();
    for (std::size_t tile = 0; tile < args_.shape.tiles(); ++tile) {
      offsets_[tile] = static_cast<std::uint32_t>(used);
      used += args_.shape.body_bytes(tile, static_cast<std::uint8_t>(codes[tile]));
    }
    return used;
  }
  void upload_layout() const {
    copy(args_.offsets, offsets_, args_.shape.tiles() * sizeof *offsets_);
  }

 private:
  DeltaArgs args_{};
  std::uint32_t* offsets_;
  cudaStream_t stream_;
};

}  // namespace

std::pair<std::size_t, std::size_t> gpu_delta_scratch_bytes(std::size_t bytes) {
  const std::size_t tiles = ceil_div(bytes, tile_elements);
  return {tiles * (tile_elements / 8 + sizeof(std::uint32_t) + 1) + bytes / 2,
          tiles * sizeof(std::uint32_t)};
}

std::size_t find_delta_on_gpu(const std::byte* now, const std::byte* base, DeltaShape shape,
                              Bytes out, const DeltaScratch& scratch, cudaStream_t stream) {
  const std::size_t codes = shape.tiles();
  if (codes > out.size()) return 0;
  DeltaPasses passes(now, base, shape, scratch, stream);
  passes.run(DeltaArgs::Pass::compare);
  passes.run(DeltaArgs::Pass::count);
  passes.copy(out.data(), passes.delta(), codes);
  passes.finish();
  const std::size_t bytes = passes.lay_out(out.data());
  if (bytes > out.size()) return 0;
  if (bytes == codes) return bytes;
  passes.upload_layout();
  passes.run(DeltaArgs::Pass::emit);
  passes.copy(out.data() + codes, passes.delta() + codes, bytes - codes);
  passes.finish();
  return bytes;
}

void apply_delta_on_gpu(std::byte* target, const std::byte* base, DeltaShape shape,
                        ConstBytes delta, const DeltaScratch& scratch, cudaStream_t stream) {
  DeltaPasses passes(target, base, shape, scratch, stream);
  passes.copy(target, base, shape.elements * shape.width);
  passes.copy(passes.delta(), delta.data(), delta.size());
  passes.lay_out(delta.data());
  passes.upload_layout();
  passes.run(DeltaArgs::Pass::patch);
  passes.finish();
}

}  // namespace repliq::detail
