#pragma once

#include <functional>
#include <list>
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
  /// Says whether it answered a request. `receiving` says that payload has just come in.
  bool step(bool receiving);
  void drop_requests() noexcept { waiting_.clear(); }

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
  bool copy_to_slot(const Waiting& waiting, const Finds& finds, FetchReply& reply);
  void send_by_nccl(const Waiting& waiting, const Finds& finds, FetchReply& reply);

  ServiceContext& service_;
  Fetcher& fetcher_;
  std::list<Waiting> waiting_;
  /// Made at the first request for it.
  std::optional<ExportedMemory> outbox_;
  std::vector<int> free_slots_;
};

}  // namespace repliq::detail
