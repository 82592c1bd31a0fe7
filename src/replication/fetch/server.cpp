#include "replication/fetch/server.hpp"

#include <algorithm>

namespace repliq::detail {

bool Server::hear(int from, MessageBody& body) {
  if (auto* request = body.AsFetchRequest()) {
    if (!service_.terms.paths.contains(request->path))
      fail(ErrorCode::transport, "{} asked for a path that is closed to it",
           service_.members.name_of(from));
    if (++requests_of_[from] > service_.terms.most_requests)
      fail(ErrorCode::transport, "{} has too many requests open", service_.members.name_of(from));
    waiting_.push_back({from, std::move(*request), Clock::now(), Clock::now()});
  } else if (const auto* unmapped = body.AsUnmapped()) {
    exported_.erase({from, unmapped->ticket});
  } else if (const auto* received = body.AsReceived()) {
    for (const std::uint64_t id : received->packs) {
      const std::shared_ptr<Pack> pack = service_.find_pack(id);
      if (pack && service_.members.place_of(from))
        service_.bases->note(service_.members.reader_number(from), pack);
    }
  } else if (const auto* locate = body.AsLocate()) {
    if (!service_.members.place_of(from))
      fail(ErrorCode::transport, "{} asked for sources in the wrong place",
           service_.members.name_of(from));
    schema::SourcesT sources;
    for (const Query& query : locate->queries) sources.assignments.push_back(assign(from, query));
    service_.members.introduce(from, sources);
    service_.send(from, std::move(sources));
  } else {
    return false;
  }
  return true;
}

Holders* Server::holders_of(const std::shared_ptr<Pack>& pack, std::uint64_t slice_key) {
  if (holders_.size() >= next_sweep_) {
    std::erase_if(holders_, [](const auto& entry) { return entry.second.first.expired(); });
    next_sweep_ = 2 * holders_.size() + 64;
  }
  constexpr std::size_t most_slices = 256;
  auto& [known, by_key] = holders_[pack->id];
  known = pack;
  return by_key.size() < most_slices || slice_key == 0 || by_key.contains(slice_key)
             ? &by_key[slice_key]
             : nullptr;
}

schema::Assignment Server::assign(int reader, const Query& query) {
  const int self = service_.terms.self;
  const std::shared_ptr<Pack> pack = service_.find_pack(query.pack() - query.slice_key());
  if (!pack) return {query.pack(), self, false};
  int origin = service_.members.origin_of(*pack, reader).value_or(self);
  if (origin == query.avoid()) origin = self;
  // Another origin sends the values without their base if it turns out to lack that.
  const bool has_base =
      query.base() != no_pack &&
      (origin != self || service_.bases->find_for(*pack, query.base() - query.slice_key()));
  int source = origin;
  if (Holders* holders = holders_of(pack, query.slice_key())) {
    holders->forget(query.avoid());
    source = holders->source_for(reader, has_base ? query.base() : no_pack, origin,
                                 [&](int peer) { return service_.members.place_of(peer); });
  }
  try {
    if (source == self && !pack->filled_replica()) service_.members.obtain(pack);
  } catch (const std::exception&) {
    // The request for its bytes meets that again.
  }
  return {query.pack(), source, has_base};
}

bool Server::step(bool receiving) {
  const std::size_t before = waiting_.size();
  waiting_.remove_if([&](const Waiting& waiting) {
    if (!answer(waiting)) return false;
    --requests_of_[waiting.from];
    return true;
  });
  const bool has_departures = departures_.step();
  // Not for long unless bytes come in, so that relays which wait for each other do fall silent.
  const Clock::time_point now = Clock::now();
  for (Waiting& waiting : waiting_) {
    const bool has_hope = receiving || now - waiting.since < service_.terms.stalling;
    if (!has_hope || now - waiting.reassured < service_.terms.patience / 4) continue;
    service_.send(waiting.from, schema::StillComingT{});
    waiting.reassured = now;
  }
  return waiting_.size() < before || has_departures;
}

void Server::forget(int reader) {
  waiting_.remove_if([&](const Waiting& waiting) { return waiting.from == reader; });
  requests_of_.erase(reader);
  departures_.forget(reader);
  exported_.erase(exported_.lower_bound({reader, 0}), exported_.lower_bound({reader + 1, 0}));
}

void Server::drop_requests() {
  waiting_.clear();
  requests_of_.clear();
  departures_.clear();
}

Found Server::find(const FetchRequest& request, const WantedPart& part) {
  std::shared_ptr<Pack> pack = service_.find_pack(part.pack());
  if (!pack || part.offset() + part.bytes() > pack->bytes) return {};
  if (pack->filled_replica()) {
    const bool from_host = is_loan(request.path) || pack->on_host;
    try {
      if (is_loan(request.path)) pack->copy_to(pack->host_replica());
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
  if (!fetch)
    return !pack->slicing && service_.members.obtain(pack) ? Found{.pack = pack, .ready = false}
                                                           : Found{};
  if (request.urgent) fetcher_.hurry(fetch);
  // What goes to the network follows the upload on the same lane.
  const bool ready = fetch->arrived >= part.offset() + part.bytes() &&
                     (request.path == Path::network || done(fetch->arrival.ready));
  const Bytes bytes = ready ? Bytes(fetch->data + part.offset(), part.bytes()) : Bytes();
  return {std::move(pack), fetch, fetch->replica, bytes, ready};
}

Found Server::find_in_whole(const WantedPart& part, const Cut& cut) {
  const std::shared_ptr<Pack> whole = service_.find_pack(part.pack() - cut.key());
  if (!whole || !cut.is_sound(whole->bytes) || part.offset() + part.bytes() > cut.bytes())
    return {};
  if (!whole->filled_replica()) {
    const bool is_coming = fetcher_.fetch_of(whole->id) || service_.members.obtain(whole);
    return is_coming ? Found{.pack = whole, .ready = false} : Found{};
  }
  whole->copy_to(whole->host_replica());
  return {.pack = whole,
          .replica = whole->host_replica(),
          .ready = done(whole->replicas.back().ready),
          .cut = cut};
}

bool Server::answer(const Waiting& waiting) {
  const FetchRequest& request = waiting.request;
  const auto finds = std::make_shared<std::vector<Found>>();
  FetchReply reply;
  reply.ticket = request.ticket;
  if (request.path == Path::network && !departures_.has_room_for(waiting.from)) return false;
  try {
    for (const WantedPart& part : request.parts) {
      const auto cut = waiting.cuts.find(finds->size());
      Found& found = finds->emplace_back(find(request, part));
      if (!found.pack && cut != waiting.cuts.end()) found = find_in_whole(part, cut->second);
      // A reader that waits for NCCL holds its turn, and so is not kept waiting.
      if (!found.ready && request.path != Path::nccl) return false;
      reply.parts.push_back(unserved(found.pack ? Outcome::declined : Outcome::missing));
      if (found.pack && found.pack->slicing && found.pack->knows_values) {
        reply.slice_digests.resize(request.parts.size());
        reply.slice_digests[finds->size() - 1] = found.pack->values.at(0).digest.value();
      }
      if (found.cut && request.path != Path::network) found = {};
    }
    if (request.path == Path::network) departures_.add(waiting.from, request, finds, reply);
    if (request.path == Path::nccl) send_by_nccl(waiting, finds, reply);
    if (request.path == Path::network || request.path == Path::nccl) return true;
    if (request.path == Path::loan) lend(finds, reply);
    if (request.path == Path::locked_loan) lend_with_locks(request, finds, reply);
    if (request.path == Path::exported) export_pieces(waiting, finds, reply);
  } catch (const OutOfMemory& error) {
    reply.text = error.what();
    reply.parts.assign(request.parts.size(), unserved(Outcome::failed));
  } catch (const Unavailable& error) {
    reply.text = error.what();
    reply.parts.assign(request.parts.size(), unserved(Outcome::unavailable));
  }
  service_.send(waiting.from, reply);
  return true;
}

}  // namespace repliq::detail
