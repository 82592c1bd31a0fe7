#include "group/device_choice.hpp"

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

DeviceChoice choose_devices(Call& call, const Log& log, const DeviceRequest& request,
                            DeviceChoice choice) {
  using Kind = DeviceRequest::Kind;
  VisibleGpus visible;
  call.attempt([&] {
    if (request.kind != Kind::host) visible = find_gpus();
    if (visible.driver_is_at_fault) {
      fail(ErrorCode::device,
           "cannot use this machine's GPUs: {}. Mend that, or ask for devices \"host\"",
           visible.absence);
    }
    if (request.kind == Kind::cuda && visible.uuids.empty()) {
      fail(ErrorCode::device, "devices \"cuda\" were asked for, but there is no GPU ({})",
           visible.absence);
    }
  });

  // A scheduler may give each rank GPUs of its own, so only ranks that see the same ones share.
  std::string seen;
  if (request.ordinals.empty())
    seen = std::accumulate(visible.uuids.begin(), visible.uuids.end(), seen);
  const std::vector<Message> claims =
      call.all_gather(MessageWriter().put_text(seen).put(request.preferred_gpu == 0).take());
  int rivals = 0;
  int rivals_on_first_gpu = 0;
  int position = 0;
  for (const int rank : call.peers().node_ranks()) {
    if (rank == call.rank()) position = rivals;
    MessageReader claim(claims[rank]);
    if (claim.get_text() != seen) continue;
    ++rivals;
    if (claim.get<bool>()) ++rivals_on_first_gpu;
  }
  if (request.seat) {
    std::tie(position, rivals) = *request.seat;
    rivals_on_first_gpu = rivals;
  }
  const bool has_chosen =
      request.preferred_gpu && (request.preferred_gpu != 0 || rivals_on_first_gpu == 1);

  call.attempt([&] {
    if (choice.backend) return;
    const int count = static_cast<int>(visible.uuids.size());
    if (count == 0) {
      if (request.kind != Kind::host)
        log.info("using the host, as there is no GPU: " + visible.absence);
      choice.backend = make_host_backend(request.host_devices);
      return;
    }
    if (rivals == 0 && count > 1 && request.ordinals.empty() && !has_chosen) {
      reject(
          "a newcomer cannot tell which of {} GPUs is free; set LOCAL_RANK and LOCAL_WORLD_SIZE, "
          "or name its devices",
          count);
    }
    std::vector<int> ordinals = request.ordinals;
    if (request.one_gpu) ordinals = {has_chosen ? *request.preferred_gpu : position % count};
    if (ordinals.empty()) ordinals = share_out_gpus(count, std::max(rivals, 1), position);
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
