#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "replication/fetch/fetcher.hpp"

namespace repliq::detail {

/// The half of a progress thread that answers: it tells readers of its own packs where to get them,
/// and serves any pack that this rank has or is receiving.
class Server {
 public:
  Server(ServiceContext& service, Fetcher& fetcher) : service_(service), fetcher_(fetcher) {}

  /// Says whether the message was for a server.
  bool hear(int from, MessageBody& body);
  /// Says whether it answered a request, or is about to. `receiving` says that payload has just
  /// come in.
  bool step(bool receiving);
  void drop_requests();

 private:
  struct Waiting {
    int from;
    FetchRequest request;
    Clock::time_point since;
    Clock::time_point reassured;
  };
  /// Where a part's bytes lie. Without a pack, this rank has none.
  struct Found {
    std::shared_ptr<Pack> pack{};
    std::shared_ptr<Fetch> fetch{};
    std::size_t replica = 0;
    Bytes bytes{};
    bool ready = true;
    /// The reader's base, if this rank has it on the same device.
    std::shared_ptr<Pack> base{};
  };
  using Finds = std::shared_ptr<std::vector<Found>>;
  /// An answer whose payload may still be on its way from a GPU to `staging`.
  struct Departure {
    int to;
    FetchReply reply;
    Finds finds;
    std::shared_ptr<PinnedSlot> staging;
  };

  int source_for(int reader, const Query& query);
  Found find(const FetchRequest& request, const WantedPart& part);
  Found find_bytes(const FetchRequest& request, const WantedPart& part);
  /// Null if a delta does not pay, or there is no memory to look for one.
  std::optional<ChunkHeader> try_delta(const Found& found, std::size_t offset,
                                       const std::function<std::byte*()>& room);
  /// Says whether it has answered.
  bool answer(const Waiting& waiting);
  void lend(const Finds& finds, FetchReply& reply);
  void send_payload(const Waiting& waiting, const Finds& finds, FetchReply& reply);
  /// Sends those whose payload is in host memory by now.
  void depart();
  void export_pieces(const Waiting& waiting, const Finds& finds, FetchReply& reply);
  void send_by_nccl(const Waiting& waiting, const Finds& finds, FetchReply& reply);

  ServiceContext& service_;
  Fetcher& fetcher_;
  std::list<Waiting> waiting_;
  std::list<Departure> departures_;
  /// What readers have mapped, by their rank and ticket.
  std::map<std::pair<int, std::uint64_t>, Finds> exported_;
};

}  // namespace repliq::detail
