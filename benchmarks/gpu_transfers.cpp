#include <algorithm>
#include <cmath>
#include <filesystem>

#include <cuda_runtime_api.h>
#include <fmt/core.h>
#include <nccl.h>
#include <unistd.h>

#include "harness.hpp"
#include "model.hpp"

namespace bench {
namespace {

using repliq::Array;
using repliq::DType;

void require_cuda(cudaError_t status) {
  require(status == cudaSuccess, cudaGetErrorString(status));
}

std::shared_ptr<std::byte> pinned_buffer(std::size_t bytes) {
  void* memory = nullptr;
  require_cuda(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault));
  return {static_cast<std::byte*>(memory), cudaFreeHost};
}

/// One GPU of each rank, and a model in a flat buffer on it and on the host.
struct Rig {
  explicit Rig(Model shapes = Model::gpt2()) : model(std::move(shapes)) {
    require_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }
  ~Rig() { cudaStreamDestroy(stream); }
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;

  void check_array(const Array& array, std::size_t offset) const {
    context.memory().copy(Array::borrow(host.data(), array.dtype(), array.shape()), array);
    check({host.data(), array.bytes()}, offset, generation);
  }
  void check_replicas() const {
    for (const Model::Part& part : model.parts) check_array(store.get(part.name), part.offset);
  }
  void change() {
    fill({host.data(), model.bytes}, 0, ++generation);
    if (rank() == 0)
      context.memory().copy(flat, Array::borrow(host.data(), DType::u8, flat.shape()));
  }
  void copy(void* target, const void* source, std::size_t bytes) const {
    require_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream));
    require_cuda(cudaStreamSynchronize(stream));
  }
  void wipe() const {
    require_cuda(cudaMemsetAsync(flat.mutable_data(), 0, model.bytes, stream));
    require_cuda(cudaStreamSynchronize(stream));
  }
  repliq::WorkingCopy lend() const {
    return {context, model.views(static_cast<std::byte*>(flat.mutable_data()), flat.device())};
  }

  const Model model;
  repliq::Context context{{.devices = fmt::format("cuda:{}", rank())}};
  const repliq::DeviceScope scope{context, context.device(0)};
  repliq::Store store{context, "weights"};
  const HostBuffer host{model.bytes};
  const Array flat = context.memory().allocate(DType::u8, {static_cast<std::int64_t>(model.bytes)},
                                               context.device(0));
  cudaStream_t stream = nullptr;
  std::uint32_t generation = 0;
};

void load() {
  Rig rig;
  rig.change();
  const std::filesystem::path path = temporary_checkpoint();
  rig.store.broadcast(rig.model.views(rig.host.data()), 0);
  repliq::save(rig.store, path);
  const std::shared_ptr<std::byte> pinned = pinned_buffer(rig.model.bytes);
  fill({pinned.get(), rig.model.bytes}, 0, rig.generation);

  const auto wipe = [&] {
    rig.store.broadcast({{"wte.weight", rig.flat.slice(0, 0, 0)}}, 0);
    rig.wipe();
  };
  const auto ours = [&] { repliq::load(rig.store, path, {.on_devices = true}); };
  const auto copy = [&] { rig.copy(rig.flat.mutable_data(), pinned.get(), rig.model.bytes); };
  report("load.gpt2.gpu",
         race(9, wipe,
              {{"repliq", ours, [&] { rig.check_replicas(); }},
               {"one pinned cudaMemcpy", copy, [&] { rig.check_array(rig.flat, 0); }}}));
  std::filesystem::remove(path);
}

void pull() {
  Rig rig(Model::uniform(1000, check_only() ? 100 : 125'000));
  rig.change();
  repliq::WorkingCopy lent = rig.lend();
  lent.commit(rig.store, rig.stream);
  const std::shared_ptr<std::byte> pinned = pinned_buffer(rig.model.bytes);
  fill({pinned.get(), rig.model.bytes}, 0, rig.generation);
  const auto ours = [&] {
    lent.pull(rig.store, rig.stream);
    require_cuda(cudaStreamSynchronize(rig.stream));
  };
  const auto copy = [&] { rig.copy(rig.flat.mutable_data(), pinned.get(), rig.model.bytes); };
  const auto check_flat = [&] { rig.check_array(rig.flat, 0); };
  report("pull.1000tensors.gpu",
         race(9, [&] { rig.wipe(); },
              {{"repliq", ours, check_flat}, {"one pinned cudaMemcpy", copy, check_flat}}));
}

void settle(ncclResult_t status, ncclComm_t communicator) {
  while (status == ncclInProgress) ncclCommGetAsyncError(communicator, &status);
  require(status == ncclSuccess, ncclGetErrorString(status));
}

/// The baselines' own. Collective.
std::shared_ptr<ncclComm> connect() {
  ncclUniqueId id{};
  if (rank() == 0) settle(ncclGetUniqueId(&id), nullptr);
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t communicator = nullptr;
  const ncclResult_t started = ncclCommInitRankConfig(&communicator, ranks(), id, rank(), &config);
  settle(started, communicator);
  return {communicator, [](ncclComm_t ending) {
            settle(ncclCommFinalize(ending), ending);
            ncclCommDestroy(ending);
          }};
}

void broadcast() {
  Rig rig;
  const auto connection = connect();
  ncclComm_t communicator = connection.get();
  auto* flat = static_cast<std::byte*>(rig.flat.mutable_data());
  const auto arrays = rig.model.views(flat, rig.flat.device());
  const auto ours = [&] { rig.store.broadcast(arrays, 0, rig.stream); };
  const auto plain = [&] {
    settle(ncclBroadcast(flat, flat, rig.model.bytes, ncclUint8, 0, communicator, rig.stream),
           communicator);
    require_cuda(cudaStreamSynchronize(rig.stream));
  };
  report(fmt::format("broadcast.gpt2.{}gpus", ranks()),
         race(9, [&] { rig.change(); },
              {{"repliq", ours, [&] { rig.check_replicas(); }},
               {"one flat ncclBroadcast", plain, [&] { rig.check_array(rig.flat, 0); }}}));
  require(rig.context.counters().nccl.transfers > 0, "repliq to use NCCL");

  // A broadcast into lent tensors also leaves the version in host memory, so both links limit it.
  repliq::WorkingCopy lent = rig.lend();
  const std::size_t share = rig.model.bytes / ranks() / sizeof(float) * sizeof(float);
  const std::shared_ptr<std::byte> pinned = pinned_buffer(share);
  const auto check_flat = [&] { rig.check_array(rig.flat, 0); };
  const auto check_share = [&] {
    if (rank() == 0) check({pinned.get(), share}, 0, rig.generation);
  };
  const std::vector<Timing> timings =
      race(9, [&] { rig.change(); },
           {{"repliq", [&] { lent.broadcast(rig.store, 0, rig.stream); }, check_flat},
            {"one flat ncclBroadcast", plain, check_flat},
            {"each GPU's share of a copy to pinned memory",
             [&] { rig.copy(pinned.get(), flat + rank() * share, share); }, check_share}});
  report(fmt::format("broadcast.lent.{}gpus", ranks()),
         {timings[0], timings[timings[1].median_ms > timings[2].median_ms ? 1 : 2]});
}

void average() {
  Rig rig;
  const auto connection = connect();
  auto* flat = static_cast<std::byte*>(rig.flat.mutable_data());
  const repliq::WorkingCopy plain_copy(rig.context, rig.model.views(flat, rig.flat.device()));
  const repliq::WorkingCopy gradients = plain_copy.zeros_like();
  const auto prepare = [&] {
    for (const repliq::WorkingCopy& copy : {plain_copy, gradients}) {
      for (const auto& [name, array] : copy.arrays())
        rig.context.memory().fill(array, rank(), rig.stream);
    }
    require_cuda(cudaStreamSynchronize(rig.stream));
  };
  const auto check_means = [&](const repliq::WorkingCopy& copy, int divisor) {
    for (const auto& [name, array] : copy.arrays()) {
      const Array on_host = rig.context.memory().clone(array, repliq::Device{});
      const auto right = [&](float value) {
        return std::abs(2.0 * value / divisor - (ranks() - 1)) < 0.01;
      };
      require(std::ranges::all_of(on_host.values<float>(), right), "the mean");
    }
  };
  const auto plain = [&] {
    settle(ncclAllReduce(flat, flat, rig.model.bytes / sizeof(float), ncclFloat32, ncclSum,
                         connection.get(), rig.stream),
           connection.get());
    require_cuda(cudaStreamSynchronize(rig.stream));
  };
  const auto ours = [&] {
    repliq::average(gradients, 1, rig.stream);
    require_cuda(cudaStreamSynchronize(rig.stream));
  };
  report(fmt::format("average.gpt2.{}gpus", ranks()),
         race(9, prepare,
              {{"repliq", ours, [&] { check_means(gradients, 1); }},
               {"one flat ncclAllReduce with ncclSum", plain,
                [&] { check_means(plain_copy, ranks()); }}}));
  require(rig.context.counters().nccl.transfers > 0, "repliq to use NCCL");
}

/// On one GPU, a weighted sum of lent tensors is nothing but their way into the slots and back.
void flatten() {
  Rig rig;
  constexpr std::int64_t tensors = 1000;
  const std::int64_t elements = check_only() ? 100 : 100'000;
  repliq::MemoryManager& memory = rig.context.memory();
  const Array all = memory.allocate(DType::f32, {tensors, elements}, rig.flat.device(), rig.stream);
  const Array other = memory.allocate(DType::f32, all.shape(), all.device(), rig.stream);
  std::vector<repliq::NamedArray> lent;  // Backwards, so that no two join into one stretch.
  for (std::int64_t index = tensors; index-- > 0;)
    lent.push_back({std::to_string(index), all.select(0, index)});
  const repliq::WorkingCopy copy(rig.context, lent);
  const auto prepare = [&] {
    memory.fill(all, 1, rig.stream);
    require_cuda(cudaStreamSynchronize(rig.stream));
  };
  const auto ours = [&] {
    repliq::sum(copy, 2, rig.stream);
    require_cuda(cudaStreamSynchronize(rig.stream));
  };
  const auto plain = [&] {
    for (const auto& [to, from] : {std::pair(other, all), {all, other}}) {
      require_cuda(cudaMemcpyAsync(to.mutable_data(), from.data(), all.bytes(),
                                   cudaMemcpyDeviceToDevice, rig.stream));
    }
    require_cuda(cudaStreamSynchronize(rig.stream));
  };
  const auto check_all = [&](float expected) {
    const Array on_host = memory.clone(all, repliq::Device{});
    require(std::ranges::count(on_host.values<float>(), expected) == all.elements(), "the values");
  };
  report("flatten.1000tensors.gpu",
         race(9, prepare,
              {{"repliq", ours, [&] { check_all(2); }},
               {"one flat copy each way", plain, [&] { check_all(1); }}}));
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_case(argc, argv,
                         {{"load", bench::load},
                          {"pull", bench::pull},
                          {"broadcast", bench::broadcast},
                          {"average", bench::average},
                          {"flatten", bench::flatten}},
                         MPI_THREAD_MULTIPLE);
}
