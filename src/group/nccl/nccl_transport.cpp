#include "group/nccl_transport.hpp"

#include <cstdlib>
#include <map>
#include <tuple>

#include "core/abandon.hpp"
#include "core/units.hpp"
#include "device/cuda/runtime.hpp"
#include "group/nccl/broadcast.hpp"
#include "group/nccl/clique.hpp"
#include "group/nccl_version.hpp"

namespace repliq::detail {
namespace {

/// The NCCL rank of each device of each rank. A rank's devices on one GPU share one.
struct Numbering {
  std::vector<std::vector<int>> nccl_rank;
  int count = 0;
  std::string obstacle;
};

Numbering number_gpus(Call& call, const std::vector<std::vector<std::string>>& gpus) {
  // With this variable, NCCL takes processes on one GPU for different hosts.
  const char* host_id = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  const std::vector<Message> reports = call.all_gather(
      MessageWriter().put(nccl_version()).put_text(host_id != nullptr ? host_id : "").take());

  Numbering numbering;
  const int first_version = MessageReader(reports[0]).get<int>();
  std::map<std::tuple<int, std::string_view, std::string_view>, std::pair<int, int>> owners;
  for (int rank = 0; rank < call.ranks(); ++rank) {
    MessageReader reader(reports[rank]);
    if (const int other = reader.get<int>(); other != first_version) {
      numbering.obstacle =
          fmt::format("rank 0 has NCCL {}, and rank {} has {}", first_version, rank, other);
    }
    const std::string_view host = reader.get_text();
    std::vector<int>& numbers = numbering.nccl_rank.emplace_back();
    for (const std::string& uuid : gpus[rank]) {
      const auto [entry, is_new] =
          owners.try_emplace({call.peers().node_of()[rank], host, uuid}, rank, numbering.count);
      const auto [owner, number] = entry->second;
      if (is_new) ++numbering.count;
      if (owner != rank)
        numbering.obstacle = fmt::format("ranks {} and {} share a GPU", owner, rank);
      numbers.push_back(number);
    }
  }
  return numbering;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(const NcclTransportSetup& setup, Numbering numbering, const Group& group)
      : pools_(setup.pools),
        traffic_(setup.traffic),
        bucket_bytes_(setup.bucket_bytes),
        nccl_ranks_(numbering.count),
        clique_(pools_.backend(), group, std::move(numbering.nccl_rank)) {}

  /// NCCL makes its connections at the first collective, which is where most set-ups fail.
  void connect(Call& call, const ncclUniqueId& id) {
    auto buffers = std::make_shared<std::map<int, Block>>();
    for (const Clique::Member& member : clique_.members()) {
      (*buffers)[member.nccl_rank] = pools_.on(member.queue.device).allocate(block_alignment);
    }
    try {
      clique_.connect(call, id, nccl_ranks_);
      clique_.launch(call, [&](const Clique::Member& member) {
        const Bytes buffer = buffers->at(member.nccl_rank).bytes();
        check_nccl(ncclBroadcast(buffer.data(), buffer.data(), buffer.size(), ncclUint8, 0,
                                 member.communicator, member.queue.stream.handle()),
                   "ncclBroadcast");
      });
      const std::vector<Event> events = clique_.record();
      clique_.wait(call, "NCCL's first broadcast",
                   [&] { return std::all_of(events.begin(), events.end(), done); });
    } catch (...) {
      abandon(buffers);
      throw;
    }
  }

  std::vector<std::string> names() const override { return {"NCCL"}; }
  bool fills(Device device, int /*root*/) const override {
    return std::any_of(clique_.members().begin(), clique_.members().end(),
                       [&](const Clique::Member& member) { return member.queue.device == device; });
  }
  bool prefers_long_extents() const override { return true; }
  GpuLinks* gpu_links() override { return &clique_; }
  GpuCollectives* gpu_collectives() override { return &clique_; }

  std::shared_ptr<Transfer> prepare(std::vector<Extent> extents) override {
    return std::make_shared<NcclBroadcast>(clique_, pools_, std::move(extents), bucket_bytes_,
                                           traffic_);
  }
  void close(Call& call) override { clique_.close(call); }

 private:
  Pools& pools_;
  Traffic& traffic_;
  std::size_t bucket_bytes_;
  int nccl_ranks_;
  Clique clique_;
};

}  // namespace

int nccl_version() {
  int version = 0;
  ncclGetVersion(&version);
  return version;
}

NcclOutcome make_nccl_transport(Call& call, const NcclTransportSetup& setup) {
  Numbering numbering = number_gpus(call, setup.gpus);
  if (!numbering.obstacle.empty()) return {nullptr, numbering.obstacle};
  if (numbering.count == 1) return {};

  ncclUniqueId id{};
  ncclResult_t status = ncclSuccess;
  if (call.rank() == 0) {
    const CurrentGpu gpu(setup.pools.backend().devices().front().ordinal());
    status = ncclGetUniqueId(&id);
  }
  const Message invitation = call.broadcast(MessageWriter().put(status).put(id).take(), 0);
  MessageReader reader(invitation);
  if (status = reader.get<ncclResult_t>(); status != ncclSuccess) {
    return {nullptr, fmt::format("ncclGetUniqueId failed: {}", ncclGetErrorString(status))};
  }

  auto transport = std::make_unique<NcclTransport>(setup, std::move(numbering), call.group());
  std::string obstacle;
  try {
    transport->connect(call, reader.get<ncclUniqueId>());
  } catch (const FatalError&) {
    throw;
  } catch (const Alarm&) {
    // The rank that raised it gives the reason.
  } catch (const std::exception& error) {
    obstacle = fmt::format("on rank {}, {}", call.rank(), error.what());
    call.raise_alarm();
  }
  for (const Message& reason : call.all_gather(obstacle)) {
    if (!reason.empty()) return {nullptr, reason};
  }
  return {std::move(transport), {}};
}

}  // namespace repliq::detail
