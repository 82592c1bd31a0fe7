#include <algorithm>
#include <array>
#include <set>

#include "core/fail.hpp"
#include "core/function_ref.hpp"
#include "device/cuda/driver.hpp"
#include "device/cuda/events.hpp"
#include "device/cuda/export.hpp"
#include "device/cuda/kernels.hpp"
#include "device/cuda/runtime.hpp"
#include "device/cuda/upstreams.hpp"
#include "device/gpus.hpp"

namespace repliq::detail {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(std::vector<Device> list)
      : Backend(std::move(list)), streams_(devices().size()) {
    for (const Device device : devices()) {
      const CurrentGpu gpu(device.ordinal());
      load_kernels();
      events_.push_back(std::make_shared<EventPool>(device.ordinal()));
      for (StreamHandle& stream : streams_[index_of(device)]) {
        cudaStream_t created = nullptr;
        check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), "cudaStreamCreate");
        stream = {created, {device.ordinal()}};
      }
      // Without it a peer copy goes through the host, which is slower but right.
      for (const int peer : peers_of(device)) succeeded(cudaDeviceEnablePeerAccess(peer, 0));
    }
    watch_for_unloading();
  }

  std::unique_ptr<Upstream> device_memory(Device device, bool direct) override {
    return make_gpu_memory(device.ordinal(), peers_of(device), shared_gate(), direct);
  }
  std::unique_ptr<Upstream> pinned_memory(bool direct) override {
    return make_pinned_memory(devices().front().ordinal(), shared_gate(), direct);
  }
  bool can_pin_pages() const override {
    return std::ranges::all_of(devices(), [](Device device) {
      int can = 0;
      check(cudaDeviceGetAttribute(&can, cudaDevAttrCanUseHostPointerForRegisteredMem,
                                   device.ordinal()),
            "cudaDeviceGetAttribute");
      return can != 0;
    });
  }
  std::shared_ptr<void> pin_pages(Bytes pages) override {
    return register_pages(pages, devices().front().ordinal(), shared_gate());
  }

  Queue queue(Device device, Lane lane) const override {
    return {device, streams_[index_of(device)][static_cast<std::size_t>(lane)].get()};
  }
  bool idle(Queue queue) override {
    if (cuda_is_unloading() || capturing(queue)) return false;  // A query would end the capture.
    const CurrentGpu gpu(queue.device.ordinal());
    return has_finished(cudaStreamQuery(queue.stream.handle()), "cudaStreamQuery");
  }
  bool capturing(Queue queue) noexcept override try {
    if (cuda_is_unloading()) return false;
    const CurrentGpu gpu(queue.device.ordinal());
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    const cudaError_t status = cudaStreamIsCapturing(queue.stream.handle(), &capture);
    // The default stream cannot be used while a stream that it is ordered against is captured.
    return succeeded(status) ? capture != cudaStreamCaptureStatusNone
                             : status == cudaErrorStreamCaptureImplicit;
  } catch (const std::exception&) {
    return false;  // The GPU has faulted, as the next call will say.
  }
  Event record(Queue queue) override {
    if (cuda_is_unloading()) return never();
    refuse_capture(queue);
    return std::make_shared<CudaEvent>(events_[index_of(queue.device)], [&](cudaEvent_t event) {
      check(cudaEventRecord(event, queue.stream.handle()), "cudaEventRecord");
    });
  }
  Event record_all(Device device) override {
    if (cuda_is_unloading()) return never();
    const Driver* api = driver();
    if (api == nullptr || api->record_context == nullptr) {
      const CurrentGpu gpu(device.ordinal());
      check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
      return nullptr;
    }
    return std::make_shared<CudaEvent>(events_[index_of(device)], [&](cudaEvent_t event) {
      CUcontext context = nullptr;
      check(api->get_context(&context), "cuCtxGetCurrent");
      check(api->record_context(context, event), "cuCtxRecordEvent");
    });
  }
  void order_after(Queue queue, const Event& event) override {
    if (is_open_ended(event)) fail(ErrorCode::device, "cannot wait for work that was not recorded");
    const auto* recorded = static_cast<const CudaEvent*>(event ? event->recorded() : nullptr);
    if (recorded == nullptr || recorded->known_done()) return;
    refuse_capture(queue);
    const CurrentGpu gpu(queue.device.ordinal());
    check(cudaStreamWaitEvent(queue.stream.handle(), recorded->handle(), cudaEventWaitDefault),
          "cudaStreamWaitEvent");
  }

  void copy(std::byte* target, Device target_device, ConstBytes source, Device source_device,
            Queue queue) override {
    if (source.empty()) return;
    const CurrentGpu gpu(queue.device.ordinal());
    const bool between_gpus = !target_device.is_host() && !source_device.is_host() &&
                              target_device.ordinal() != source_device.ordinal();
    if (between_gpus) {
      check(cudaMemcpyPeerAsync(target, target_device.ordinal(), source.data(),
                                source_device.ordinal(), source.size(), queue.stream.handle()),
            "cudaMemcpyPeerAsync");
    } else {
      check(cudaMemcpyAsync(target, source.data(), source.size(), cudaMemcpyDefault,
                            queue.stream.handle()),
            "cudaMemcpyAsync");
    }
  }
  void gather(Bytes target, const std::byte* source, const ByteLayout& layout,
              Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    gather_on_gpu(target, source, layout, queue.stream.handle());
  }
  void scatter(std::byte* target, const ByteLayout& layout, ConstBytes source,
               Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    scatter_on_gpu(target, layout, source, queue.stream.handle());
  }
  void fill(std::byte* target, const ByteLayout& layout, std::size_t bytes, std::uint64_t pattern,
            Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    fill_on_gpu(target, layout, bytes, pattern, queue.stream.handle());
  }
  void convert(const Conversion& conversion, Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    convert_on_gpu(conversion, queue.stream.handle());
  }
  void combine(const Combination& job, Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    combine_on_gpu(job, queue.stream.handle());
  }
  void copy_bucket(const BucketCopy& job, Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    copy_bucket_on_gpu(job, queue.stream.handle());
  }
  std::size_t digest_scratch_bytes(std::size_t bytes, std::size_t runs) const override {
    return gpu_digest_scratch_bytes(bytes, runs);
  }
  DigestReader digest(std::span<const ConstBytes> runs, Bytes scratch, Bytes pinned_scratch,
                      Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    return digest_on_gpu(runs, scratch, pinned_scratch, queue.stream.handle());
  }

  std::pair<std::size_t, std::size_t> step_scratch_bytes(const StepJob& job) const override {
    return gpu_step_scratch_bytes(job);
  }
  CodingResult encode_steps(const StepJob& job, Bytes delta, const StepScratch& scratch,
                            Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    return encode_steps_on_gpu(job, delta, scratch, queue.stream.handle());
  }
  std::optional<std::uint64_t> decode_steps(const StepJob& job, ConstBytes delta,
                                            const StepScratch& scratch, Queue queue) override {
    const CurrentGpu gpu(queue.device.ordinal());
    return decode_steps_on_gpu(job, delta, scratch, queue.stream.handle());
  }

  HeapPiece piece_at(Device device, const std::byte* address) override {
    return find_heap_piece(device.ordinal(), address);
  }
  Descriptor export_piece(Device device, const HeapPiece& piece) override {
    return export_heap_piece(device.ordinal(), piece);
  }
  std::shared_ptr<std::byte> import_pieces(Device device, std::span<const std::uint64_t> sizes,
                                           FunctionRef<Descriptor()> next_piece) override {
    return import_heap_pieces(device.ordinal(), sizes, next_piece, shared_gate());
  }

  int activate(int ordinal) override {
    int previous = 0;
    check(cudaGetDevice(&previous), "cudaGetDevice");
    check(return_to_gpu(ordinal), "cudaSetDevice");
    return previous;
  }

 private:
  /// This rank's other GPUs that `device` can address, and be addressed by.
  std::vector<int> peers_of(Device device) const {
    const auto reaches = [](int from, int to) {
      int can = 0;
      check(cudaDeviceCanAccessPeer(&can, from, to), "cudaDeviceCanAccessPeer");
      return can != 0;
    };
    std::set<int> peers;
    for (const Device other : devices()) {
      const int here = device.ordinal();
      const int there = other.ordinal();
      if (here != there && reaches(here, there) && reaches(there, here)) peers.insert(there);
    }
    return {peers.begin(), peers.end()};
  }

  static constexpr std::size_t lanes = static_cast<std::size_t>(Lane::collective) + 1;
  std::vector<std::array<StreamHandle, lanes>> streams_;
  std::vector<std::shared_ptr<EventPool>> events_;
};

}  // namespace

std::shared_ptr<Backend> make_cuda_backend(const std::vector<int>& ordinals) {
  std::vector<Device> devices;
  devices.reserve(ordinals.size());
  for (const int ordinal : ordinals) {
    devices.emplace_back(DeviceKind::cuda, static_cast<int>(devices.size()), ordinal);
  }
  return std::make_shared<CudaBackend>(std::move(devices));
}

}  // namespace repliq::detail
