#include "group/relay_transport.hpp"

#include <array>
#include <map>
#include <utility>

#include "memory/staging.hpp"

namespace repliq::detail {
namespace {

/// The chunks that one rank has in flight.
constexpr std::size_t window = 8;

class Relay final : public Transfer {
 public:
  Relay(const RelaySetup& setup, std::vector<Extent> extents)
      : backend_(setup.backend),
        traffic_(setup.traffic),
        network_(setup.network),
        extents_(std::move(extents)) {
    if (setup.topology.domains() == 1) return;
    slices_ = cut_into_slices(extents_, setup.chunk_bytes);
    for (const Extent& extent : extents_) {
      if (!routes_.contains(extent.root))
        routes_[extent.root] = setup.topology.route(setup.rank, extent.root, slices_.size());
    }
    std::erase_if(slices_, [&](const Slice& slice) {
      return !route_of(slice).parent && route_of(slice).children.empty();
    });
    if (backend_.is_host()) return;
    std::size_t largest = 0;
    for (const Slice& slice : slices_) largest = std::max(largest, slice.bytes);
    for (std::size_t i = 0; i < std::min(window, slices_.size()); ++i) {
      stages_[i].pinned = PinnedSlot(setup.pools, largest);
    }
  }

  void run(Call& call, Supply& supply) override {
    if (slices_.empty()) return;
    const Meter::Use use(network_);
    const Clock::time_point start = Clock::now();
    // Chunks below `retired` are done with, below `forwarded` here, and below `begun` on their way.
    std::size_t begun = 0;
    std::size_t forwarded = 0;
    std::size_t retired = 0;
    const Call::Subject oldest_in_flight(call, [&] {
      const std::string_view name = extents_[slices_[retired].extent].array_name;
      return name.empty() ? "" : name_arrays(name);
    });
    call.wait("the payload", [&] {
      const std::size_t before = begun + forwarded + retired;
      for (; forwarded < begun && has_arrived(forwarded); ++forwarded) forward(call, forwarded);
      while (retired < forwarded && has_left(retired)) ++retired;
      while (begun < std::min(retired + window, slices_.size()) && begin(call, supply, begun)) {
        ++begun;
      }
      if (begun + forwarded + retired > before) call.note_work();
      return retired == slices_.size();
    });
    std::size_t bytes = 0;
    for (const Slice& slice : slices_) bytes += slice.bytes;
    traffic_.note_rate(bytes, Clock::now() - start);
  }

 private:
  struct Stage {
    ConstBytes buffer;
    PinnedSlot pinned;
    Request arrival;
    std::vector<Request> departures;
  };

  const Route& route_of(const Slice& slice) const {
    return routes_.at(extents_[slice.extent].root);
  }

  bool begin(Call& call, Supply& supply, std::size_t index) {
    const Slice& slice = slices_[index];
    const Route& route = route_of(slice);
    const Extent& extent = extents_[slice.extent];
    Stage& stage = stages_[index % window];
    const Bytes replica((route.parent ? extent.targets[0] : extent.source) + slice.offset,
                        slice.bytes);
    if (route.parent) {
      stage.buffer = stage.pinned.room_for(replica);
      stage.arrival =
          call.endpoint().receive(stage.pinned.room_for(replica), *route.parent, Tag::payload);
      network_.count({.bytes_received = slice.bytes});
      return true;
    }

    const Queue queue = backend_.queue(backend_.devices()[extent.origin], Lane::download);
    if (!supply.ready(slice, queue)) return false;
    stage.buffer = stage.pinned.download(replica, queue);
    return true;
  }

  bool has_arrived(std::size_t index) {
    Stage& stage = stages_[index % window];
    return stage.arrival.test() && stage.pinned.idle();
  }

  void forward(Call& call, std::size_t index) {
    const Slice& slice = slices_[index];
    const Route& route = route_of(slice);
    Stage& stage = stages_[index % window];
    stage.departures.clear();
    for (const int child : route.children) {
      stage.departures.push_back(call.endpoint().send(stage.buffer, child, Tag::payload));
      network_.count({.transfers = 1, .bytes_sent = slice.bytes});
    }
    if (!route.parent) return;
    stage.pinned.upload({extents_[slice.extent].targets[0] + slice.offset, slice.bytes},
                        backend_.queue(backend_.devices().front(), Lane::upload));
  }

  bool has_left(std::size_t index) {
    Stage& stage = stages_[index % window];
    return std::all_of(stage.departures.begin(), stage.departures.end(),
                       [](Request& request) { return request.test(); }) &&
           stage.pinned.idle();
  }

  Backend& backend_;
  Traffic& traffic_;
  Meter& network_;
  std::vector<Extent> extents_;
  std::vector<Slice> slices_;
  /// By root. All ranks take the slices in one order, so those of several roots match up.
  std::map<int, Route> routes_;
  std::array<Stage, window> stages_;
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
