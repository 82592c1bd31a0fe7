#include "group/staged_nccl.hpp"

#include <array>
#include <deque>
#include <utility>

#include "memory/batch_copy.hpp"

namespace repliq::detail {
namespace {

/// One slot can be filled, one sent and one emptied at a time.
constexpr std::size_t slot_count = 3;

class StagedBroadcast final : public Transfer {
 public:
  StagedBroadcast(const StagedNcclSetup& setup, std::vector<Extent> extents)
      : setup_(setup),
        backend_(setup.pools.backend()),
        nccl_(*setup.nccl.gpu_collectives()),
        extents_(std::move(extents)) {
    cut_into_stages();
    if (stages_.empty()) return;
    // Every GPU must receive, though only a rank's first has a use for the bytes.
    for (const Device device : backend_.devices()) {
      const std::size_t slots = device.index() == 0 ? std::min(slot_count, stages_.size()) : 1;
      const bool receives = setup.nccl.fills(device, setup.rank);
      slots_.push_back(setup.pools.on(device).allocate(receives ? slots * slot_bytes_ : 0));
    }
    const std::vector<int> domain = setup.topology.domain(setup.rank);
    const std::size_t place = std::ranges::find(domain, setup.rank) - domain.begin();
    for (std::size_t index = 0; index < stages_.size(); ++index) {
      const std::size_t share =
          round_up(ceil_div(stages_[index].bytes, domain.size()), block_alignment);
      plan_copies(stages_[index], slot_of(index), place * share, (place + 1) * share);
    }
  }

  void run(Call& call, Supply& supply) override {
    if (stages_.empty()) return;
    const GpuLinks::Turn turn = nccl_.wait_for_turn(call);
    const Meter::Use use(setup_.traffic.nccl);
    try {
      for (std::size_t index = 0; index < stages_.size(); ++index) {
        // A launch into a full stream blocks, where no deadline could be checked.
        constexpr std::size_t most_in_flight = 64;
        wait_for_stages(call, most_in_flight);
        enqueue(call, supply, index);
      }
      wait_for_stages(call, 0);
    } catch (...) {
      nccl_.abort();  // Or its kernels would spin for good, and block the application's work.
      let_gpus_settle(backend_, call.group().timeout());
      throw;
    }
  }

 private:
  /// What one NCCL call carries: slices of one root, each after the one before in the slot.
  struct Stage {
    int root;
    BatchCopy to_slot;
    BatchCopy to_arrays;
    BatchCopy to_host;
    std::vector<Slice> slices{};
    std::size_t bytes = 0;
  };

  void cut_into_stages() {
    using Direction = BatchCopy::Direction;
    const std::size_t room = round_up(ceil_div(setup_.bucket_bytes, 4), block_alignment);
    for (std::size_t index = 0; index < extents_.size(); ++index) {
      const Extent& extent = extents_[index];
      if (extent.lent.empty() && setup_.topology.domains() == 1) continue;
      for (std::size_t at = 0, bytes = 0; at < extent.bytes; at += bytes) {
        if (stages_.empty() || stages_.back().root != extent.root || stages_.back().bytes == room) {
          stages_.push_back({extent.root,
                             {setup_.pools, Direction::pack},
                             {setup_.pools, Direction::unpack},
                             {setup_.pools, Direction::unpack}});
        }
        Stage& stage = stages_.back();
        bytes = std::min(extent.bytes - at, room - stage.bytes);
        stage.slices.push_back({index, at, bytes});
        stage.bytes += round_up(bytes, block_alignment);
        slot_bytes_ = std::max(slot_bytes_, stage.bytes);
      }
    }
  }

  std::byte* slot_of(std::size_t stage) const {
    return slots_[0].data() + stage % slot_count * slot_bytes_;
  }

  /// This rank's GPU writes the slot's bytes from `share_begin` to `share_end` to the host.
  void plan_copies(Stage& stage, std::byte* slot, std::size_t share_begin, std::size_t share_end) {
    const bool sends = stage.root == setup_.rank;
    for (std::size_t place = 0; const Slice& slice : stage.slices) {
      const Extent& extent = extents_[slice.extent];
      for (const auto& [array, offset] : extent.lent) {
        const std::size_t begin = std::max(offset, slice.offset);
        const std::size_t end = std::min(offset + array.bytes(), slice.offset + slice.bytes);
        if (begin >= end) continue;
        (sends ? stage.to_slot : stage.to_arrays)
            .add(array, begin - offset, {slot + place + (begin - slice.offset), end - begin});
      }
      if (sends && extent.lent.empty()) {
        stage.to_slot.add(stage.to_slot.on_host({extent.source + slice.offset, slice.bytes}).data(),
                          {slot + place, slice.bytes});
      }
      const std::size_t begin = std::max(place, share_begin);
      const std::size_t end = std::min(place + slice.bytes, share_end);
      if (extent.targets[0] != nullptr && begin < end) {
        const Bytes target(extent.targets[0] + slice.offset + (begin - place), end - begin);
        stage.to_host.add(stage.to_host.on_host(target).data(), {slot + begin, end - begin});
      }
      place += round_up(slice.bytes, block_alignment);
    }
    for (BatchCopy* copy : {&stage.to_slot, &stage.to_arrays, &stage.to_host}) copy->prepare();
  }

  void enqueue(Call& call, Supply& supply, std::size_t index) {
    Stage& stage = stages_[index];
    const auto lane = [&](Lane which) { return backend_.queue(backend_.devices().front(), which); };
    const bool sends = stage.root == setup_.rank;
    std::array<Event, 3>& last_uses = last_uses_[index % slot_count];
    for (const Event& use : last_uses)
      backend_.order_after(lane(sends ? Lane::flatten : Lane::collective), use);
    if (sends) {
      for (const Slice& slice : stage.slices) {
        if (!extents_[slice.extent].lent.empty()) continue;
        nccl_.wait(call, "the payload", [&] { return supply.ready(slice, lane(Lane::flatten)); });
      }
      backend_.order_after(lane(Lane::collective), stage.to_slot.launch(lane(Lane::flatten)));
    }

    std::vector<std::byte*> buffers;
    for (const Block& slots : slots_)
      buffers.push_back(buffers.empty() ? slot_of(index) : slots.data());
    nccl_.broadcast(call, buffers, stage.bytes, stage.root);
    setup_.traffic.nccl.count({1, sends ? stage.bytes : 0, sends ? 0 : stage.bytes});
    for (const Device device : std::span(backend_.devices()).subspan(1)) {
      if (slots_[device.index()])
        in_flight_.push_back(backend_.record(backend_.queue(device, Lane::collective)));
    }

    const Event landed = backend_.record(lane(Lane::collective));
    stage.to_arrays.follow(landed);
    stage.to_host.follow(landed);
    last_uses = {landed, stage.to_arrays.launch(lane(Lane::unflatten)),
                 stage.to_host.launch(lane(Lane::download))};
    in_flight_.insert(in_flight_.end(), last_uses.begin(), last_uses.end());
  }

  void wait_for_stages(Call& call, std::size_t events_left) {
    nccl_.wait(call, "an NCCL broadcast", [&] {
      for (; !in_flight_.empty() && done(in_flight_.front()); in_flight_.pop_front())
        call.note_work();
      return in_flight_.size() <= events_left;
    });
  }

  StagedNcclSetup setup_;
  Backend& backend_;
  GpuCollectives& nccl_;
  std::vector<Extent> extents_;
  std::vector<Stage> stages_;
  std::size_t slot_bytes_ = 0;
  /// For each device.
  std::vector<Block> slots_;
  std::array<std::array<Event, 3>, slot_count> last_uses_;
  std::deque<Event> in_flight_;
};

class StagedNccl final : public Transport {
 public:
  explicit StagedNccl(const StagedNcclSetup& setup) : setup_(setup) {}

  std::vector<std::string> names() const override {
    if (setup_.topology.domains() == 1) return {};
    return setup_.nccl.names();
  }
  bool fills(Device /*device*/, int /*root*/) const override { return true; }
  bool prefers_long_extents() const override { return true; }
  bool reaches_lent_arrays() const override { return true; }

  std::shared_ptr<Transfer> prepare(std::vector<Extent> extents) override {
    return std::make_shared<StagedBroadcast>(setup_, std::move(extents));
  }
  void close(Call& /*call*/) override {}

 private:
  StagedNcclSetup setup_;
};

}  // namespace

std::unique_ptr<Transport> make_staged_nccl(const StagedNcclSetup& setup) {
  return std::make_unique<StagedNccl>(setup);
}

}  // namespace repliq::detail
