#pragma once

#include <list>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "replication/fetch/departures.hpp"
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
  bool is_coding() const noexcept { return departures_.is_coding(); }
  bool is_idle() const noexcept { return waiting_.empty() && departures_.is_idle(); }
  /// The reader has gone.
  void forget(int reader);
  void drop_requests();

 private:
  struct Waiting {
    int from;
    FetchRequest request;
    Clock::time_point since;
    Clock::time_point reassured;
    std::map<std::size_t, Cut> cuts = cuts_of(request);
  };

  /// Those of a pack, or of one of its slices. Null if readers have asked for too many of those.
  Holders* holders_of(const std::shared_ptr<Pack>& pack, std::uint64_t slice_key);
  schema::Assignment assign(int reader, const Query& query);
  Found find(const FetchRequest& request, const WantedPart& part);
  /// For a part of a slice that this rank lacks.
  Found find_in_whole(const WantedPart& part, const Cut& cut);
  /// Says whether it has answered.
  bool answer(const Waiting& waiting);
  void lend(const Finds& finds, FetchReply& reply);
  void lend_with_locks(const FetchRequest& request, const Finds& finds, FetchReply& reply);
  void export_pieces(const Waiting& waiting, const Finds& finds, FetchReply& reply);
  void send_by_nccl(const Waiting& waiting, const Finds& finds, FetchReply& reply);

  ServiceContext& service_;
  Fetcher& fetcher_;
  std::list<Waiting> waiting_;
  std::map<int, std::size_t> requests_of_;
  /// By the id of their pack, and by the key of a slice or 0.
  std::unordered_map<std::uint64_t,
                     std::pair<std::weak_ptr<Pack>, std::map<std::uint64_t, Holders>>>
      holders_;
  std::size_t next_sweep_ = 64;
  Departures departures_{service_};
  /// What readers have mapped, by their rank and ticket.
  std::map<std::pair<int, std::uint64_t>, Finds> exported_;
};

}  // namespace repliq::detail
