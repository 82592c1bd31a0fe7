#include <algorithm>

#include "store/lazy/link.hpp"

namespace repliq::detail {
namespace {

/// How many requests may be open at once. Exported slots are few, and shared among readers.
constexpr std::size_t usual_window = 8;
constexpr std::size_t exported_window = 3;
/// A blocked thread's request need not wait for room behind a prefetch.
constexpr std::size_t urgent_room = 2;

/// Looking for a delta costs the source a pass, so an array that seems dense is only sampled.
constexpr int chunks_to_seem_dense = 2;
constexpr std::size_t chunks_per_sample = 8;

Meter& meter_of(Traffic& traffic, Path path) {
  if (path == Path::mpi) return traffic.mpi;
  if (path == Path::nccl) return traffic.nccl;
  return path == Path::loan ? traffic.shared_memory : traffic.exported_memory;
}

}  // namespace

void Link::take_on(const std::shared_ptr<Fetch>& fetch) {
  fetch->source = source_;
  fetch->asked = fetch->arrived;
  ++fetch->attempt;
  fetch->urgent || fetch->arrived > 0 ? queue_.push_front(fetch) : queue_.push_back(fetch);
}

void Link::expect(int change) {
  if (!owed()) note_life();
  questions_ += change;
}

bool Link::step() {
  // One at a time, so that it is relayed and the next is asked for before more work is done here.
  const bool landed = landing() && landings_.front().done();
  if (landed) {
    const std::shared_ptr<Ask> ask = std::move(landings_.front().ask);
    landings_.pop_front();
    land(*ask);
    note_life();
  }
  while (ask_for_more()) {
  }
  return landed;
}

std::shared_ptr<Fetch> Link::next_in_queue() {
  for (; !queue_.empty(); queue_.pop_front()) {
    const Fetch& fetch = *queue_.front();
    if (!fetch.ended && fetch.source == source_ && fetch.asked < fetch.pack->bytes)
      return queue_.front();
  }
  return nullptr;
}

Path Link::path_for(const Fetch& fetch) const {
  const Runtime& runtime = depot_.runtime;
  if (runtime.shared.others.contains(source_)) return Path::loan;
  if (fetch.mpi_only || fetch.base || runtime.backend().is_host()) return Path::mpi;
  if (depot_.on_this_node(source_)) return can_import_ ? Path::exported : Path::mpi;
  return runtime.settings.nccl_fetch && runtime.transport->gpu_links() ? Path::nccl : Path::mpi;
}

bool Link::ask_for_more() {
  const std::shared_ptr<Fetch> first = next_in_queue();
  if (!first) return false;
  Path path = path_for(*first);
  const std::size_t window =
      (path == Path::exported ? exported_window : usual_window) + (first->urgent ? urgent_room : 0);
  if (asks_.size() + landings_.size() >= window) return false;
  if (path == Path::nccl && !nccl_ask_.expired()) return false;

  const auto ask = std::make_shared<Ask>();
  if (path == Path::nccl) {
    ask->turn = depot_.runtime.transport->gpu_links()->try_turn();
    nccl_ask_ = ask->turn ? ask : nullptr;
  }
  ask->request = {++tickets_, path == Path::nccl && !ask->turn ? Path::mpi : path, first->urgent,
                  static_cast<int>(first->replica)};
  try {
    for (auto fetch = first; fetch && fetch->replica == first->replica &&
                             path_for(*fetch) == path && add_part(*ask, fetch);) {
      fetch = next_in_queue();
    }
    const std::vector<FetchRequest::Part>& parts = ask->request.parts;
    const bool always_in_place =
        depot_.runtime.backend().is_host() && parts.size() == 1 && parts[0].base == no_pack;
    // A parcel must be received whatever happens, so its room is found first.
    if (ask->request.path == Path::mpi && !always_in_place) {
      ask->staging = depot_.runtime.pools->pinned().allocate(ask->request.bytes());
    }
  } catch (const OutOfMemory&) {
    if (ask->fetches.empty()) listener_.on_end(first, std::current_exception());
    for (const auto& [fetch, attempt] : ask->fetches)
      listener_.on_end(fetch, std::current_exception());
    return true;
  }
  expect(0);
  ask->use.emplace(meter_of(depot_.runtime.traffic, ask->request.path));
  depot_.send(source_, ask->request.write());
  asks_[ask->request.ticket] = ask;
  return true;
}

/// Says whether the request has room for more.
bool Link::add_part(Ask& ask, const std::shared_ptr<Fetch>& fetch) {
  const Runtime& runtime = depot_.runtime;
  const Pack& pack = *fetch->pack;
  const Path path = ask.request.path;
  const std::size_t long_chunk = runtime.settings.bucket_bytes & -block_alignment;
  const std::size_t largest = path == Path::mpi        ? depot_.chunk_bytes()
                              : path == Path::exported ? std::min(long_chunk, Depot::slot_bytes)
                                                       : long_chunk;
  const std::size_t most_parts = path == Path::nccl ? 64 : 4096;
  const bool whole = fetch->asked == 0 && ask.footprint + pack.footprint <= largest;
  // Chunks travel alone, so that nothing holds one back behind the next.
  if (!whole && !ask.fetches.empty()) return false;

  if (path != Path::loan && fetch->data == nullptr) {
    fetch->arrival.block =
        runtime.pools->replicas(pack.device_of(fetch->replica)).allocate_lasting(pack.footprint);
    fetch->data = fetch->arrival.block.data();
    fetch->start = Clock::now();
  }
  const std::size_t left = pack.bytes - fetch->asked;
  const std::size_t bytes = path == Path::loan ? left : std::min(left, largest);
  const bool try_delta = fetch->base && path == Path::mpi &&
                         (fetch->dense_chunks < chunks_to_seem_dense ||
                          fetch->asked / largest % chunks_per_sample == 0);
  ask.request.parts.push_back(
      {pack.id, fetch->asked, bytes, try_delta ? fetch->base->id : no_pack});
  ask.fetches.emplace_back(fetch, fetch->attempt);
  ask.footprint += pack.footprint;
  fetch->asked += bytes;
  return whole && ask.fetches.size() < most_parts;
}

}  // namespace repliq::detail
