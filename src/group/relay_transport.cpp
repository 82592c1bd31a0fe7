#include "group/relay_transport.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "memory/staging.hpp"

namespace repliq::detail {
namespace {

/// The chunks that one rank has in flight.
constexpr std::size_t relay_window = 8;

/// Each chunk passes four points on a rank, and all pass them in one order. It is begun; it is
/// sized, once its root has coded it or its label has come; it is forwarded, once it is here; and
/// it is retired, once it has left and is in place. A relay that does not code has no labels.
class Relay final : public Transfer {
 public:
  Relay(const RelaySetup& setup, std::vector<Extent> extents)
      : setup_(setup), extents_(std::move(extents)) {
    if (setup.topology.domains() == 1) return;
    // At each change of root, the chain of relays runs empty for a chunk's time at each hop.
    const bool has_one_root = std::ranges::all_of(
        extents_, [&](const Extent& extent) { return extent.root == extents_.front().root; });
    slices_ = cut_into_slices(extents_, setup.chunk_bytes,
                              has_one_root ? setup.step_chunk_bytes : setup.chunk_bytes);
    for (const Extent& extent : extents_) {
      if (!routes_.contains(extent.root))
        routes_[extent.root] = setup.topology.route(setup.rank, extent.root, slices_.size());
    }
    std::erase_if(slices_, [&](const Slice& slice) {
      return !route_of(slice).parent && route_of(slice).children.empty();
    });
    std::size_t largest = 0;
    for (const Slice& slice : slices_) largest = std::max(largest, slice.bytes);
    if (codes() && !slices_.empty()) setup.coders->start();
    const std::size_t window = relay_window + (codes() ? setup.coders->threads() : 0);
    while (stages_.size() < std::min(window, slices_.size())) {
      Stage& stage = stages_.emplace_back();
      if (setup.backend.is_host() && codes())
        stage.spare = setup.pools.pinned().try_allocate(largest);
      try {
        if (!setup.backend.is_host()) stage.pinned = PinnedSlot(setup.pools, largest);
      } catch (const OutOfMemory&) {
        stages_.pop_back();
        if (stages_.empty()) throw;
        break;  // Fewer chunks in flight are only slower.
      }
    }
  }

  void run(Call& call, Supply& supply) override {
    if (!slices_.empty()) move_slices(call, supply);
    // The call keeps the transfer, but what follows in it may need this memory.
    stages_.clear();
    for (Extent& extent : extents_) extent.base = {};
  }
  bool is_sound() const override { return is_sound_; }

 private:
  /// What goes ahead of a chunk.
  struct Label {
    std::uint64_t bytes;
    std::uint64_t digest;
    std::uint32_t coding;
    /// The child of the root that is to say when the chunk has come, to time their link, or -1.
    std::int32_t timed_rank;
  };
  struct Stage {
    /// For a GPU's chunk, raw or coded.
    PinnedSlot pinned;
    /// For the code of a host's chunk. It may be empty.
    Block spare;
    Label label{};
    ConstBytes payload;
    std::optional<CodingJob> job;
    bool is_working = false;
    Request arrival;
    std::vector<Request> departures;
    std::byte receipt{};
    std::optional<Request> receipt_arrival;

    Bytes room_for_code() const { return spare ? spare.bytes() : pinned.bytes(); }
    bool is_raw() const { return static_cast<Coding>(label.coding) == Coding::raw; }
  };

  void move_slices(Call& call, Supply& supply) {
    const Meter::Use use(setup_.network);
    std::size_t begun = 0;
    std::size_t sized = 0;
    std::size_t forwarded = 0;
    std::size_t retired = 0;
    const Call::Subject oldest_in_flight(call, [&] {
      const std::string_view name = extents_[slices_[retired].extent].array_name;
      return name.empty() ? "" : name_arrays(name);
    });
    call.wait("the payload", [&] {
      const std::size_t before = begun + sized + forwarded + retired;
      for (std::size_t index = retired; index < begun; ++index) poll(call, index);
      while (retired < forwarded && has_left(retired)) ++retired;
      const std::size_t end = std::min(retired + stages_.size(), slices_.size());
      while (begun < end && begin(call, supply, begun)) ++begun;
      while (sized < begun && size(call, sized)) ++sized;
      for (; forwarded < sized && has_arrived(forwarded); ++forwarded) forward(call, forwarded);
      if (begun + sized + forwarded + retired > before) {
        call.note_work();
      } else if (went_small_) {
        std::this_thread::sleep_for(coding_nap);
      }
      return retired == slices_.size();
    });
  }

  bool codes() const { return setup_.coders != nullptr; }
  const Route& route_of(const Slice& slice) const {
    return routes_.at(extents_[slice.extent].root);
  }
  Stage& stage_of(std::size_t index) { return stages_[index % stages_.size()]; }
  /// Where this rank has the chunk's values, or is to get them.
  Chunk chunk_of(const Slice& slice) const {
    const Extent& extent = extents_[slice.extent];
    const bool receives = route_of(slice).parent.has_value();
    return {{(receives ? extent.targets[0] : extent.source) + slice.offset, slice.bytes},
            setup_.backend.devices()[receives ? 0 : extent.origin],
            extent.type,
            extent.base.from(slice.offset)};
  }
  Queue queue_of(const Chunk& chunk, Lane lane) const {
    return setup_.backend.queue(chunk.device, lane);
  }

  /// A fault of a GPU is this rank's error, once the other ranks have had their bytes.
  void poll(Call& call, std::size_t index) {
    Stage& stage = stage_of(index);
    try {
      stage.is_working = stage.is_working && !stage.job->poll();
    } catch (const std::exception&) {
      stage.is_working = false;
      call.attempt([] { throw; });
    }
    if (stage.receipt_arrival && stage.receipt_arrival->test()) {
      stage.receipt_arrival.reset();
      setup_.link->note_arrival(stage.label.bytes, Clock::now());
    }
  }

  bool begin(Call& call, Supply& supply, std::size_t index) {
    const Slice& slice = slices_[index];
    Stage& stage = stage_of(index);
    stage.label = {slice.bytes, 0, static_cast<std::uint32_t>(Coding::raw), -1};
    if (const std::optional<int> parent = route_of(slice).parent) {
      if (codes()) {
        stage.arrival = call.endpoint().receive(std::as_writable_bytes(std::span(&stage.label, 1)),
                                                *parent, Tag::label);
      }
      return true;
    }

    Chunk chunk = chunk_of(slice);
    const Queue queue = queue_of(chunk, Lane::download);
    if (!supply.ready(slice, queue)) return false;
    if (!codes()) return true;
    const bool has_base = chunk.base.start != nullptr;
    stage.is_working = slice.bytes >= least_coded_bytes && !stage.room_for_code().empty() &&
                       setup_.link->codes(has_base);
    setup_.link->note_choice(has_base, stage.is_working, slice.bytes);
    if (!stage.is_working) return true;
    stage.job.emplace(*setup_.coders, std::move(chunk), setup_.backend.record(queue),
                      stage.room_for_code());
    poll(call, index);
    return true;
  }

  bool size(Call& call, std::size_t index) {
    Stage& stage = stage_of(index);
    if (stage.is_working || !stage.arrival.test()) return false;
    const Chunk chunk = chunk_of(slices_[index]);
    Label& label = stage.label;
    if (const std::optional<int> parent = route_of(slices_[index]).parent) {
      if (stage.is_raw() ? label.bytes != chunk.bytes.size()
                         : label.bytes - 1 >= chunk.bytes.size())
        fail(ErrorCode::transport, "rank {} sent a chunk of a wrong size", *parent);
      // With no room of its own a code cannot be decoded, but it can be passed on.
      const bool has_room = !stage.is_raw() && !stage.room_for_code().empty();
      const Bytes room = (has_room ? stage.room_for_code() : stage.pinned.room_for(chunk.bytes))
                             .first(label.bytes);
      stage.payload = room;
      stage.arrival = call.endpoint().receive(room, *parent, Tag::payload);
      setup_.network.count({.bytes_received = room.size()});
      return true;
    }

    if (stage.job) {
      const ChunkHeader& header = stage.job->header();
      label = {header.bytes, header.digest, static_cast<std::uint32_t>(header.coding), -1};
      // Decoding takes about as long as encoding.
      setup_.link->note_coding(chunk.base.start != nullptr, chunk.bytes.size(), header.bytes,
                               2 * stage.job->seconds());
      stage.job.reset();
    }
    stage.payload = stage.is_raw()
                        ? stage.pinned.download(chunk.bytes, queue_of(chunk, Lane::download))
                        : stage.room_for_code().first(label.bytes);
    return true;
  }

  bool has_arrived(std::size_t index) {
    Stage& stage = stage_of(index);
    return stage.arrival.test() && stage.pinned.idle();
  }

  void forward(Call& call, std::size_t index) {
    const Route& route = route_of(slices_[index]);
    Stage& stage = stage_of(index);
    Endpoint& endpoint = call.endpoint();
    went_small_ = keeps_coders_busy(stage.label.bytes, slices_[index].bytes);
    stage.departures.clear();
    if (route.parent && stage.label.timed_rank == setup_.rank)
      stage.departures.push_back(endpoint.send({&stage.receipt, 1}, *route.parent, Tag::receipt));
    if (!route.parent && codes() &&
        setup_.link->note_departure(stage.is_raw(), stage.label.bytes, Clock::now())) {
      stage.label.timed_rank = route.children.front();
      stage.receipt_arrival =
          endpoint.receive({&stage.receipt, 1}, stage.label.timed_rank, Tag::receipt);
    }
    for (const int child : route.children) {
      if (codes()) {
        stage.departures.push_back(
            endpoint.send(std::as_bytes(std::span(&stage.label, 1)), child, Tag::label));
      }
      stage.departures.push_back(endpoint.send(stage.payload, child, Tag::payload));
      setup_.network.count({.transfers = 1, .bytes_sent = stage.payload.size()});
    }
    if (route.parent) place(call, index);
  }

  void place(Call& call, std::size_t index) {
    Stage& stage = stage_of(index);
    Chunk chunk = chunk_of(slices_[index]);
    if (stage.is_raw()) return stage.pinned.upload(chunk.bytes, queue_of(chunk, Lane::upload));
    if (stage.room_for_code().empty()) {
      is_sound_ = false;
      return;
    }
    const auto& [bytes, digest, coding, timed_rank] = stage.label;
    stage.job.emplace(*setup_.coders, std::move(chunk),
                      ChunkHeader{bytes, digest, static_cast<Coding>(coding)}, stage.payload);
    stage.is_working = true;
    poll(call, index);
  }

  bool has_left(std::size_t index) {
    Stage& stage = stage_of(index);
    if (stage.is_working || stage.receipt_arrival || !stage.pinned.idle() ||
        !std::ranges::all_of(stage.departures, &Request::test))
      return false;
    if (stage.job) is_sound_ &= stage.job->is_sound();
    stage.job.reset();
    return true;
  }

  RelaySetup setup_;
  std::vector<Extent> extents_;
  std::vector<Slice> slices_;
  /// By root. All ranks take the slices in one order, so those of several roots match up.
  std::map<int, Route> routes_;
  std::deque<Stage> stages_;
  bool is_sound_ = true;
  /// Whether the last chunk to be forwarded keeps the coders busy.
  bool went_small_ = false;
};

class RelayTransport final : public Transport {
 public:
  explicit RelayTransport(const RelaySetup& setup) : setup_(setup) {}

  std::vector<std::string> names() const override {
    if (setup_.topology.domains() == 1) return {};
    const std::string network(setup_.network.name());
    if (setup_.passes_gpus) return {network, "pinned staging"};
    return {network};
  }
  bool fills(Device device, int root) const override {
    return device.index() == 0 && setup_.rank != root;
  }
  bool prefers_long_extents() const override { return false; }

  std::shared_ptr<Transfer> prepare(std::vector<Extent> extents) override {
    return std::make_shared<Relay>(setup_, std::move(extents));
  }
  void close(Call& /*call*/) override {}

 private:
  RelaySetup setup_;
};

}  // namespace

std::unique_ptr<Transport> make_relay_transport(const RelaySetup& setup) {
  return std::make_unique<RelayTransport>(setup);
}

}  // namespace repliq::detail
