#include "group/nccl/broadcast.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "core/units.hpp"

namespace repliq::detail {

NcclBroadcast::NcclBroadcast(Clique& clique, Pools& pools, std::vector<Extent> extents,
                             std::size_t bucket_bytes, Traffic& traffic)
    : clique_(clique),
      traffic_(traffic),
      extents_(std::move(extents)),
      scratch_(pools.backend().devices().size()) {
  constexpr std::size_t most_calls_per_group = 64;
  std::size_t filled = 0;
  std::size_t largest = 0;
  for (const Slice& slice : cut_into_slices(extents_, bucket_bytes)) {
    if (buckets_.empty() || filled + slice.bytes > bucket_bytes ||
        buckets_.back().size() == most_calls_per_group) {
      buckets_.emplace_back();
      filled = 0;
    }
    buckets_.back().push_back(slice);
    filled += round_up(slice.bytes, block_alignment);
    largest = std::max(largest, filled);
  }

  for (const Clique::Member& member : clique_.members()) {
    if (std::any_of(extents_.begin(), extents_.end(),
                    [&](const Extent& extent) { return needs_scratch(extent, member); })) {
      scratch_[member.queue.device.index()] = pools.on(member.queue.device).allocate(largest);
    }
  }
}

void NcclBroadcast::run(Call& call, Supply& supply) {
  std::deque<Event> in_flight;
  const auto all_landed = [&] {
    for (; !in_flight.empty() && done(in_flight.front()); in_flight.pop_front()) call.note_work();
    return in_flight.empty();
  };

  const GpuLinks::Turn turn = clique_.wait_for_turn(call);
  const Meter::Use use(traffic_.nccl);
  try {
    for (const Bucket& bucket : buckets_) {
      for (const Slice& slice : bucket) {
        const Clique::Member* member = sender(extents_[slice.extent]);
        if (member == nullptr) continue;
        clique_.wait(call, "the payload", [&] { return supply.ready(slice, member->queue); });
      }
      // A launch into a full stream blocks, where no deadline could be checked.
      constexpr std::size_t most_in_flight = 16;
      clique_.wait(call, "an NCCL broadcast", [&] {
        return all_landed() || in_flight.size() < most_in_flight * clique_.members().size();
      });
      clique_.launch(call, [&](const Clique::Member& member) { enqueue(bucket, member); });
      for (Event& event : clique_.record()) in_flight.push_back(std::move(event));
      for (const Slice& slice : bucket) {
        const bool sends = sender(extents_[slice.extent]) != nullptr;
        traffic_.nccl.count({1, sends ? slice.bytes : 0, sends ? 0 : slice.bytes});
      }
    }
    clique_.wait(call, "an NCCL broadcast", all_landed);
  } catch (...) {
    clique_.abort();  // Or its kernels would spin for good, and block the application's work.
    throw;
  }
}

void NcclBroadcast::enqueue(const Bucket& bucket, const Clique::Member& member) const {
  const int device = member.queue.device.index();
  std::size_t scratch_used = 0;
  for (const Slice& slice : bucket) {
    const Extent& extent = extents_[slice.extent];
    const bool sends = sender(extent) == &member;
    std::byte* target = nullptr;
    if (needs_scratch(extent, member)) {
      target = scratch_[device].data() + scratch_used;
      scratch_used += round_up(slice.bytes, block_alignment);
    } else {
      target = (extent.targets[device] != nullptr ? extent.targets[device] : extent.source) +
               slice.offset;
    }
    check_nccl(
        ncclBroadcast(sends ? extent.source + slice.offset : target, target, slice.bytes, ncclUint8,
                      nccl_root(extent), member.communicator, member.queue.stream.handle()),
        "ncclBroadcast");
  }
}

bool NcclBroadcast::needs_scratch(const Extent& extent, const Clique::Member& member) const {
  return extent.targets[member.queue.device.index()] == nullptr && sender(extent) != &member;
}

const Clique::Member* NcclBroadcast::sender(const Extent& extent) const {
  for (const Clique::Member& member : clique_.members()) {
    if (member.nccl_rank == nccl_root(extent)) return &member;
  }
  return nullptr;
}

}  // namespace repliq::detail
