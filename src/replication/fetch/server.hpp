#pragma once

#include <list>
#include <map>
#include <memory>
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
  void drop_requests();

 private:
  struct Waiting {
    int from;
    FetchRequest request;
    Clock::time_point since;
    Clock::time_point reassured;
  };

  schema::Assignment assign(int reader, const Query& query);
  Found find(const FetchRequest& request, const WantedPart& part);
  /// Says whether it has answered.
  bool answer(const Waiting& waiting);
  void lend(const Finds& finds, FetchReply& reply);
  void export_pieces(const Waiting& waiting, const Finds& finds, FetchReply& reply);
  void send_by_nccl(const Waiting& waiting, const Finds& finds, FetchReply& reply);

  ServiceContext& service_;
  Fetcher& fetcher_;
  std::list<Waiting> waiting_;
  Departures departures_{service_};
  /// What readers have mapped, by their rank and ticket.
  std::map<std::pair<int, std::uint64_t>, Finds> exported_;
};

}  // namespace repliq::detail
