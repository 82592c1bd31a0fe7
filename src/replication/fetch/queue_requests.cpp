#include <algorithm>

#include "replication/fetch/queue.hpp"

namespace repliq::detail {
namespace {

/// How many requests may be open at once. One for exported memory is for a whole bucket.
constexpr std::size_t usual_window = 8;
constexpr std::size_t exported_window = 3;
/// A blocked thread's request need not wait for room behind a prefetch.
constexpr std::size_t urgent_room = 2;

Meter& meter_of(const ServiceContext& service, Path path) {
  Traffic& traffic = service.local.traffic();
  if (path == Path::network) return service.network;
  if (path == Path::nccl) return traffic.nccl;
  return is_loan(path) ? traffic.shared_memory : traffic.exported_memory;
}

bool brings_descriptors(Path path) { return path == Path::exported || path == Path::locked_loan; }

}  // namespace

FetchQueue::~FetchQueue() {
  for (const Upload& upload : uploads_) {
    try {
      if (upload.mapped) wait(upload.end);
    } catch (const std::exception&) {
      // A GPU that has faulted runs nothing more.
    }
  }
}

void FetchQueue::take_on(const std::shared_ptr<Fetch>& fetch) {
  fetch->source = source_;
  fetch->asked = fetch->arrived;
  fetch->start_afresh();
  fetch->urgent || fetch->arrived > 0 ? queue_.push_front(fetch) : queue_.push_back(fetch);
}

void FetchQueue::expect(int change) {
  if (!owed()) note_life();
  questions_ += change;
}

bool FetchQueue::step() {
  // One at a time, so that it is relayed and the next is asked for before more work is done here.
  const bool landed = !arriving_.empty() && advance(arriving_.front());
  if (landed) {
    const std::shared_ptr<PendingRequest> pending = std::move(arriving_.front().pending);
    arriving_.pop_front();
    land(*pending);
    note_life();
  }
  for (const Arrival& arrival : arriving_) advance(arrival);
  for (; !uploads_.empty() && done(uploads_.front().end); uploads_.pop_front()) {
    Upload& upload = uploads_.front();
    upload.mapped = nullptr;
    if (upload.ticket) service_.send(source_, schema::UnmappedT{{}, *upload.ticket});
  }
  while (request_more()) {
  }
  return landed;
}

std::shared_ptr<Fetch> FetchQueue::next_in_queue() {
  for (; !queue_.empty(); queue_.pop_front()) {
    const Fetch& fetch = *queue_.front();
    if (!fetch.ended && fetch.source == source_ && fetch.asked < fetch.pack->bytes)
      return queue_.front();
  }
  return nullptr;
}

Path FetchQueue::path_for(const Fetch& fetch) const {
  if (fetch.network_only) return Path::network;
  if (service_.borrows_from(source_, fetch.replica))
    return can_map_ || service_.terms.loan == Path::loan ? service_.terms.loan : Path::network;
  if (fetch.base != no_pack || fetch.replica == service_.local.host_replica()) return Path::network;
  if (service_.members.maps_gpus_of(source_)) {
    // Mapping takes several driver calls, which cost more than a small array's way through the
    // host.
    return can_map_ && fetch.pack->bytes >= service_.chunk_bytes() ? Path::exported : Path::network;
  }
  return service_.local.settings.nccl_fetch && service_.terms.paths.contains(Path::nccl)
             ? Path::nccl
             : Path::network;
}

bool FetchQueue::request_more() {
  const std::shared_ptr<Fetch> first = next_in_queue();
  if (!first) return false;
  try {
    if (!socket_ && brings_descriptors(path_for(*first))) socket_.emplace();
  } catch (const Error& error) {
    stop_mapping(error.what());
  }
  const Path path = path_for(*first);
  const bool has_base = first->base != no_pack;
  const bool coded = path == Path::network && !first->raw_only && link_.codes(has_base);
  const std::size_t window = (coded                    ? link_.window(has_base)
                              : path == Path::exported ? exported_window
                                                       : usual_window) +
                             (first->urgent ? urgent_room : 0);
  if (open_.size() + arriving_.size() + uploads_.size() >= window) return false;
  if (path == Path::nccl && !nccl_request_.expired()) return false;

  const auto pending = std::make_shared<PendingRequest>();
  if (path == Path::nccl) {
    pending->turn = service_.fabric.devices.transport->gpu_links()->try_turn();
    nccl_request_ = pending->turn ? pending : nullptr;
  }
  pending->request = {{},
                      ++tickets_,
                      path == Path::nccl && !pending->turn ? Path::network : path,
                      first->urgent,
                      service_.queue(first->replica).device.index(),
                      {},
                      brings_descriptors(path) ? socket_->address() : "",
                      coded};
  try {
    for (auto fetch = first; fetch && fetch->replica == first->replica &&
                             path_for(*fetch) == path && !(coded && fetch->raw_only) &&
                             add_part(*pending, fetch);) {
      fetch = next_in_queue();
    }
    const std::vector<WantedPart>& parts = pending->request.parts;
    const bool always_in_place =
        first->replica == service_.local.host_replica() && parts.size() == 1 && !coded;
    // Payload must be received whatever happens, so its room is found first.
    if (pending->request.path == Path::network && !always_in_place)
      *pending->staging = PinnedSlot(*service_.local.pools, total_bytes(parts));
    if (path == Path::network) link_.note_choice(has_base, coded, total_bytes(parts));
  } catch (const OutOfMemory&) {
    if (coded && !pending->fetches.empty()) {
      // Raw chunks need less room, or none.
      for (const auto& [fetch, attempt] : pending->fetches) {
        fetch->raw_only = true;
        take_on(fetch);
      }
      return true;
    }
    if (pending->fetches.empty()) listener_.on_end(first, std::current_exception());
    for (const auto& [fetch, attempt] : pending->fetches)
      listener_.on_end(fetch, std::current_exception());
    return true;
  }
  expect(0);
  pending->use.emplace(meter_of(service_, pending->request.path));
  service_.send(source_, pending->request);
  open_[pending->request.ticket] = pending;
  return true;
}

/// Says whether the request has room for more.
bool FetchQueue::add_part(PendingRequest& pending, const std::shared_ptr<Fetch>& fetch) {
  const Pack& pack = *fetch->pack;
  const Path path = pending.request.path;
  const std::size_t long_chunk = service_.fabric.bucket_bytes & -block_alignment;
  const bool coded = pending.request.coded;
  const std::vector<WantedPart>& parts = pending.request.parts;
  const bool has_base = (parts.empty() ? fetch->base : parts.front().base()) != no_pack;
  const std::size_t largest = coded                   ? service_.fabric.coded_chunk_bytes(has_base)
                              : path == Path::network ? service_.chunk_bytes()
                                                      : long_chunk;
  const bool whole = fetch->asked == 0 && pending.footprint + pack.footprint <= largest;
  // Chunks travel alone, so that nothing holds one back behind the next.
  if (!whole && !pending.fetches.empty()) return false;

  if (!is_loan(path) && fetch->data == nullptr) {
    fetch->arrival.block = service_.local.pools->replicas(pack.device_of(fetch->replica))
                               .allocate_lasting(pack.footprint);
    fetch->data = fetch->arrival.block.data();
  }
  const std::size_t left = pack.bytes - fetch->asked;
  // Every reader cuts a pack at the same places, and so can be sent the same code.
  const std::size_t bytes =
      is_loan(path) ? left : std::min(left, largest - (coded ? fetch->asked % largest : 0));
  pending.request.parts.emplace_back(pack.id, fetch->asked, bytes, coded ? fetch->base : no_pack);
  if (pack.slicing) add_cut(pending.request, pack.slicing->cut);
  pending.fetches.emplace_back(fetch, fetch->attempt);
  pending.footprint += pack.footprint;
  fetch->asked += bytes;
  // With more axes, a follower's message could be over its limit.
  return whole && pending.request.cuts.size() + pending.request.axes.size() < most_parts / 2 &&
         pending.fetches.size() < (path == Path::nccl || path == Path::exported ? 64 : most_parts);
}

}  // namespace repliq::detail
