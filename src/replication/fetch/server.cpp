#include "replication/fetch/server.hpp"

#include <algorithm>

#include "replication/fetch/holders.hpp"

namespace repliq::detail {

bool Server::hear(int from, MessageBody& body) {
  if (auto* request = body.AsFetchRequest()) {
    const bool can_serve =
        request->path != Path::nccl || service_.fabric.devices.transport->gpu_links() != nullptr;
    if (!can_serve)
      fail(ErrorCode::transport, "rank {} asked for NCCL, which the group lacks", from);
    waiting_.push_back({from, std::move(*request), Clock::now(), Clock::now()});
  } else if (const auto* unmapped = body.AsUnmapped()) {
    exported_.erase({from, unmapped->ticket});
  } else if (const auto* received = body.AsReceived()) {
    for (const std::uint64_t id : received->packs) {
      if (const auto pack = service_.local.directory.find(id)) service_.bases.note(from, pack);
    }
  } else if (const auto* locate = body.AsLocate()) {
    schema::SourcesT sources;
    for (const Query& query : locate->queries) sources.assignments.push_back(assign(from, query));
    service_.send(from, std::move(sources));
  } else {
    return false;
  }
  return true;
}

schema::Assignment Server::assign(int reader, const Query& query) {
  const int self = service_.group.rank();
  const std::shared_ptr<Pack> pack = service_.local.directory.find(query.pack());
  if (!pack) return {query.pack(), self, false};
  if (!pack->holders) pack->holders = std::make_shared<Holders>();
  pack->holders->forget(query.avoid());
  const bool has_base = service_.bases.find_for(*pack, query.base()) != nullptr;
  return {query.pack(),
          pack->holders->source_for(reader, has_base ? query.base() : no_pack, self,
                                    service_.peers.node_of()),
          has_base};
}

bool Server::step(bool receiving) {
  const std::size_t before = waiting_.size();
  waiting_.remove_if([&](const Waiting& waiting) { return answer(waiting); });
  const bool has_departures = departures_.step();
  // Only while bytes come in, so that relays which wait for each other do fall silent.
  for (Waiting& waiting : waiting_) {
    if (!receiving || Clock::now() - waiting.reassured < service_.patience() / 4) continue;
    service_.send(waiting.from, schema::StillComingT{});
    waiting.reassured = Clock::now();
  }
  return waiting_.size() < before || has_departures;
}

void Server::drop_requests() {
  waiting_.clear();
  departures_.clear();
}

Found Server::find(const FetchRequest& request, const WantedPart& part) {
  std::shared_ptr<Pack> pack = service_.local.directory.find(part.pack());
  if (!pack || part.offset() + part.bytes() > pack->bytes) return {};
  if (pack->filled_replica()) {
    const bool from_host = request.path == Path::loan || pack->on_host;
    try {
      if (request.path == Path::loan) pack->copy_to(pack->host_replica());
    } catch (const OutOfMemory&) {
      // The loan is declined.
    }
    const std::size_t index = pack->filled_replica(from_host ? pack->host_replica()
                                                             : pack->home % pack->device_replicas())
                                  .value();
    const Pack::Replica& replica = pack->replicas[index];
    return {std::move(pack),
            nullptr,
            index,
            {replica.data() + part.offset(), part.bytes()},
            done(replica.ready)};
  }
  std::shared_ptr<Fetch> fetch = fetcher_.fetch_of(part.pack());
  if (!fetch) return {};
  if (request.urgent) fetcher_.hurry(fetch);
  // What goes to the network follows the upload on the same lane.
  const bool ready = fetch->arrived >= part.offset() + part.bytes() &&
                     (request.path == Path::network || done(fetch->arrival.ready));
  const Bytes bytes = ready ? Bytes(fetch->data + part.offset(), part.bytes()) : Bytes();
  return {std::move(pack), fetch, fetch->replica, bytes, ready};
}

bool Server::answer(const Waiting& waiting) {
  const FetchRequest& request = waiting.request;
  const auto finds = std::make_shared<std::vector<Found>>();
  FetchReply reply;
  reply.ticket = request.ticket;
  for (const WantedPart& part : request.parts) {
    const Found& found = finds->emplace_back(find(request, part));
    // A reader that waits for NCCL holds its turn, and so is not kept waiting.
    if (!found.ready && request.path != Path::nccl) return false;
    reply.parts.push_back(unserved(found.pack ? Outcome::declined : Outcome::missing));
  }
  try {
    if (request.path == Path::network) departures_.add(waiting.from, request, finds, reply);
    if (request.path == Path::nccl) send_by_nccl(waiting, finds, reply);
    if (request.path == Path::network || request.path == Path::nccl) return true;
    if (request.path == Path::loan) lend(finds, reply);
    if (request.path == Path::exported) export_pieces(waiting, finds, reply);
  } catch (const OutOfMemory& error) {
    reply.text = error.what();
    std::ranges::fill(reply.parts, unserved(Outcome::failed));
  }
  service_.send(waiting.from, reply);
  return true;
}

}  // namespace repliq::detail
