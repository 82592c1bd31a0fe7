#include "replication/fetch/fetcher.hpp"

#include <algorithm>
#include <utility>

#include "device/host/kernels.hpp"
#include "model/commit_digests.hpp"

namespace repliq::detail {

FetchQueue& Fetcher::queue_for(int rank) {
  return queues_.try_emplace(rank, service_, static_cast<Listener&>(*this), rank).first->second;
}

void Fetcher::add(const std::shared_ptr<FetchOrder>& order) {
  for (const std::shared_ptr<Pack>& pack : order->take_packs()) add(order, pack);
}

void Fetcher::add(const std::shared_ptr<FetchOrder>& order, const std::shared_ptr<Pack>& pack) {
  const std::shared_ptr<Fetch> begun = fetch_of(pack->id);
  if (pack->filled_replica()) {
    settle(*pack, *order, nullptr);
  } else if (begun) {
    if (begun->pack == pack) {
      begun->orders.push_back(order);
    } else {
      deferred_.emplace_back(order, pack);
    }
    if (order->urgent) hurry(begun);
  } else {
    const auto fetch = fetches_[pack->id] = std::make_shared<Fetch>();
    fetch->pack = pack;
    fetch->replica = pack->on_host ? pack->host_replica() : order->replicas.front();
    fetch->orders = {order};
    fetch->urgent = order->urgent;
    fetch->base = base_for(*fetch);
    if (pack->slicing) ++slices_under_way_[pack->id - pack->slice_key()];
    locate(fetch, no_rank);
  }
}

std::uint64_t Fetcher::base_for(const Fetch& fetch) {
  const std::shared_ptr<Pack> base = service_.bases->own_for(*fetch.pack);
  const bool usable = as_base(base, fetch.pack->device_of(fetch.replica)).start != nullptr;
  return usable && queue_for(fetch.pack->owner).wants_bases() ? base->id : no_pack;
}

void Fetcher::locate(const std::shared_ptr<Fetch>& fetch, int avoid) {
  const int owner = fetch->pack->owner;
  if (service_.members.maps_gpus_of(owner)) return queue_for(owner).take_on(fetch);
  fetch->source = no_rank;
  fetch->start_afresh();
  queries_[owner].queries.emplace_back(fetch->pack->id, fetch->base, avoid,
                                       fetch->pack->slice_key());
}

void Fetcher::hear(int from, MessageBody& body) {
  queue_for(from).note_life();
  if (auto* reply = body.AsFetchReply()) queue_for(from).hear(std::move(*reply));
  if (body.AsNcclDone() != nullptr) queue_for(from).confirm_nccl();
  if (body.AsSources() == nullptr) return;
  queue_for(from).expect(-1);
  for (const schema::Assignment& assignment : body.AsSources()->assignments) {
    const std::shared_ptr<Fetch> fetch = fetch_of(assignment.pack());
    if (!fetch || fetch->source != no_rank || fetch->pack->owner != from) continue;
    const int source = assignment.source();
    if (!service_.members.reach(source)) {
      locate(fetch, source);
      continue;
    }
    // A loan is of a whole pack.
    const bool suits = queue_for(source).silence() < service_.terms.patience &&
                       (fetch->data == nullptr || !service_.borrows_from(source, fetch->replica));
    if (!assignment.has_base() || (suits && !queue_for(source).wants_bases()))
      fetch->base = no_pack;
    queue_for(suits ? source : from).take_on(fetch);
  }
}

bool Fetcher::step() {
  bool landed = false;
  for (auto& [rank, each] : queues_) landed |= each.step();
  for (const auto& [order, pack] : std::exchange(deferred_, {})) add(order, pack);
  send_messages();
  settle_ended();
  // After a pause of this process's own, the sources need a chance to answer.
  const Clock::time_point now = Clock::now();
  if (now - std::exchange(last_step_, now) > service_.terms.patience) {
    for (auto& [rank, each] : queues_) each.note_life();
  }
  if (Clock::now() >= next_check_) check_silence();
  return landed;
}

void Fetcher::send_messages() {
  const auto in_parts = [](const auto& list, const auto& send) {
    for (auto first = list.begin(), last = first; first != list.end(); first = last) {
      last += std::min<std::ptrdiff_t>(list.end() - first, most_parts);
      send(std::vector(first, last));
    }
  };
  for (const auto& [owner, locate] : std::exchange(queries_, {})) {
    in_parts(locate.queries, [&, to = owner](std::vector<Query> queries) {
      queue_for(to).expect(1);
      service_.send(to, schema::LocateT{{}, std::move(queries)});
    });
  }
  for (const auto& [owner, received] : std::exchange(receipts_, {})) {
    in_parts(received.packs, [&, to = owner](std::vector<std::uint64_t> packs) {
      service_.send(to, schema::ReceivedT{{}, std::move(packs)});
    });
  }
}

bool Fetcher::lose(int source) {
  bool was_needed = false;
  for (const auto& [id, fetch] : fetches_) {
    if (fetch->source != source) continue;
    locate(fetch, source);
    was_needed = true;
  }
  queues_.erase(source);
  return was_needed;
}

void Fetcher::start_over(int owner) {
  queries_.clear();
  queues_.erase(owner);
  for (const auto& [id, fetch] : fetches_) locate(fetch, no_rank);
}

void Fetcher::settle_ended() {
  for (const auto& [fetch, error] : std::exchange(ended_, {})) {
    for (const auto& order : std::exchange(fetch->orders, {})) settle(*fetch->pack, *order, error);
  }
}

void Fetcher::check_silence() {
  next_check_ = Clock::now() + service_.terms.patience / 16;
  const Pack* stalled = nullptr;
  Clock::duration longest{};
  for (const auto& [id, fetch] : fetches_) {
    const int owner = fetch->pack->owner;
    const int source = fetch->source == no_rank ? owner : fetch->source;
    const Clock::duration silence = queue_for(source).silence();
    if (source != owner && silence > service_.terms.patience) {
      service_.members.pass_over(source, "it has fallen silent");
      queue_for(owner).take_on(fetch);
    }
    if (source != owner || silence <= longest) continue;
    longest = silence;
    stalled = fetch->pack.get();
  }

  if (longest < std::exchange(longest_silence_, longest)) deadline_.note_progress();
  if (stalled == nullptr) return;
  const std::optional<std::string> error = deadline_.check(longest, service_.group.limits(), [&] {
    return fmt::format("array {}: no answer from {}", quote(stalled->array_name),
                       service_.members.name_of(stalled->owner));
  });
  if (error) service_.members.time_out(Error(ErrorCode::timeout, *error));
}

bool Fetcher::is_sound(const Fetch& fetch) const try {
  const std::byte* copy = fetch.arrival.loan ? fetch.arrival.loan.get() : fetch.data;
  return matches_digests(*service_.local.pools, *fetch.pack, copy, service_.queue(fetch.replica));
} catch (const OutOfMemory&) {
  return false;
}

bool Fetcher::take_slice_digest(const Fetch& fetch) {
  Pack& slice = *fetch.pack;
  const std::uint64_t digest =
      digest_bytes({fetch.arrival.loan ? fetch.arrival.loan.get() : fetch.data, slice.bytes});
  if (fetch.relayed_digest != 0 && fetch.relayed_digest != digest) return false;
  slice.values = {{0, slice.bytes, digest}};
  slice.knows_values = true;
  return true;
}

void Fetcher::on_arrival(const std::shared_ptr<Fetch>& fetch) {
  Pack& pack = *fetch->pack;
  if (pack.slicing ? !take_slice_digest(*fetch) : fetch->is_relayed && !is_sound(*fetch)) {
    service_.members.pass_over(
        fetch->source, fmt::format("it sent wrong bytes of array {}", quote(pack.array_name)));
    fetch->arrived = 0;
    fetch->arrival.loan = nullptr;
    fetch->is_relayed = false;
    fetch->relayed_digest = 0;
    return queue_for(pack.owner).take_on(fetch);
  }
  service_.local.traffic().unfetched_bytes -= static_cast<std::int64_t>(pack.bytes);
  pack.offer(fetch->replica, fetch->arrival);
  // Whichever rank of a node asks first gets the next value, so each keeps its base.
  if (queue_for(pack.owner).wants_bases() && !service_.borrows_from(pack.owner, fetch->replica)) {
    service_.bases->note(service_.group.rank(), fetch->pack);
    // With the receipt the owner lets go of the old base, which other slices may still need.
    const std::uint64_t whole = pack.id - pack.slice_key();
    if (!pack.slicing || slices_under_way_[whole] == 1)
      receipts_[pack.owner].packs.push_back(whole);
  }
  on_end(fetch, nullptr);
}

void Fetcher::on_missing(const std::shared_ptr<Fetch>& fetch) {
  if (fetch->source != fetch->pack->owner) return locate(fetch, fetch->source);
  const std::string message = fmt::format(
      "array {} of version {} is not resident, and {} no longer keeps that version for this "
      "reader; take a new snapshot",
      quote(fetch->pack->array_name), fetch->orders.at(0)->version,
      service_.members.name_of(fetch->source));
  on_end(fetch, std::make_exception_ptr(Error(ErrorCode::evicted, message)));
}

void Fetcher::on_refusal(const std::shared_ptr<Fetch>& fetch, std::exception_ptr error) {
  fetch->source != fetch->pack->owner ? locate(fetch, fetch->source)
                                      : on_end(fetch, std::move(error));
}

void Fetcher::on_end(const std::shared_ptr<Fetch>& fetch, std::exception_ptr error) {
  if (std::exchange(fetch->ended, true)) return;
  ended_.emplace_back(fetch, std::move(error));
  const std::uint64_t whole = fetch->pack->id - fetch->pack->slice_key();
  if (fetch->pack->slicing && --slices_under_way_[whole] == 0) slices_under_way_.erase(whole);
  fetches_.erase(fetch->pack->id);
}

void Fetcher::settle(Pack& pack, FetchOrder& order, std::exception_ptr error) const {
  try {
    for (const std::size_t replica : order.replicas) {
      if (!error) pack.copy_to(replica);
    }
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  order.settle(std::move(error));
}

void Fetcher::cancel(const std::exception_ptr& error) {
  for (const auto& [id, fetch] : std::exchange(fetches_, {})) on_end(fetch, error);
  for (const auto& [order, pack] : std::exchange(deferred_, {})) order->settle(error);
  queries_.clear();
  receipts_.clear();
  settle_ended();
}

std::shared_ptr<Fetch> Fetcher::fetch_of(std::uint64_t pack) const {
  const auto found = fetches_.find(pack);
  return found != fetches_.end() ? found->second : nullptr;
}

void Fetcher::hurry(const std::shared_ptr<Fetch>& fetch) {
  if (!std::exchange(fetch->urgent, true) && fetch->source != no_rank) {
    queue_for(fetch->source).hurry(fetch);
  }
}

bool Fetcher::awaits_code() const {
  return std::ranges::any_of(queues_, [](const auto& entry) { return entry.second.awaits_code(); });
}

bool Fetcher::is_receiving() const {
  return std::ranges::any_of(queues_,
                             [](const auto& entry) { return entry.second.is_receiving(); });
}

}  // namespace repliq::detail
