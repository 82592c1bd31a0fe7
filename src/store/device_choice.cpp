#include "store/device_choice.hpp"

#include <numeric>

#include "device/gpus.hpp"
#include "device/host/host_backend.hpp"

namespace repliq::detail {

std::vector<int> share_out_gpus(int gpus, int ranks, int position) {
  if (ranks >= gpus) return {position % gpus};
  const int first = position * gpus / ranks;
  std::vector<int> ordinals((position + 1) * gpus / ranks - first);
  std::iota(ordinals.begin(), ordinals.end(), first);
  return ordinals;
}

DeviceChoice choose_devices(Call& call, const Log& log, const DeviceRequest& request) {
  using Kind = DeviceRequest::Kind;
  VisibleGpus visible;
  call.attempt([&] {
    if (request.kind != Kind::host) visible = find_gpus();
    if (request.kind == Kind::cuda && visible.uuids.empty()) {
      fail(ErrorCode::device, "devices \"cuda\" were asked for, but there is no GPU ({})",
           visible.absence);
    }
  });

  // A scheduler may give each rank GPUs of its own, so only ranks that see the same ones share.
  Message claim;
  if (request.ordinals.empty())
    claim = std::accumulate(visible.uuids.begin(), visible.uuids.end(), claim);
  const std::vector<Message> claims = call.all_gather(claim);
  int rivals = 0;
  int position = 0;
  for (const int rank : call.channel().node_ranks()) {
    if (rank == call.rank()) position = rivals;
    if (claims[rank] == claim) ++rivals;
  }

  DeviceChoice choice;
  call.attempt([&] {
    const int count = static_cast<int>(visible.uuids.size());
    if (count == 0) {
      if (request.kind != Kind::host)
        log.info("using the host, as there is no GPU: " + visible.absence);
      choice.backend = make_host_backend(request.host_devices);
      return;
    }
    const std::vector<int> ordinals =
        request.ordinals.empty() ? share_out_gpus(count, rivals, position) : request.ordinals;
    for (const int ordinal : ordinals) {
      if (ordinal >= count) {
        fail(ErrorCode::device, "there is no device cuda:{}; CUDA sees {} GPUs", ordinal, count);
      }
      choice.gpus.push_back(visible.uuids[ordinal]);
    }
    choice.backend = make_cuda_backend(ordinals);
  });
  call.agree();
  return choice;
}

}  // namespace repliq::detail
