#include "replication/follow/mesh_service.hpp"

#include <algorithm>
#include <climits>
#include <utility>

namespace repliq::detail {
namespace {

/// Each side has its own settings, so these two are fixed.
constexpr std::size_t largest_mesh_chunk = 4 * mib;
constexpr std::size_t most_mesh_requests = 4 * LinkChoice::widest_window;

}  // namespace

MeshService::MeshService(LocalState& local, Group& group, Mesh::Setup setup)
    : ReplicationService(local, group), mesh_([&] {
        setup.wake = [this] { wake(); };
        return make_mesh(std::move(setup));
      }()) {}

void MeshService::start_with(std::shared_ptr<Bases> bases, int self, std::set<Path> paths,
                             std::optional<std::uint64_t> store) {
  // A relay gives up on its own source before its readers give up on it.
  start(std::move(bases), *mesh_,
        {.self = self,
         .paths = std::move(paths),
         .loan = Path::locked_loan,
         .patience = relay_patience,
         .stalling = 2 * relay_patience,
         .largest_chunk = largest_mesh_chunk,
         .most_requests = most_mesh_requests,
         .store = store});
}

const Card* MeshService::card_of(int peer) const {
  const auto found = cards_.find(peer);
  return found != cards_.end() ? &found->second : nullptr;
}

bool MeshService::shares_node_with(int peer) const {
  const Card* card = card_of(peer);
  return card != nullptr && card->node_key == mesh_->card().node_key;
}

void MeshService::disconnect(int peer, std::string cause) {
  cards_.erase(peer);
  mesh_->disconnect(peer, std::move(cause));
}

bool MeshService::before_messages() {
  const std::vector<Mesh::Change> changes = mesh_->take_changes();
  for (const Mesh::Change& change : changes) {
    if (change.card) {
      on_opening(change.peer, cards_[change.peer] = *change.card);
      continue;
    }
    cards_.erase(change.peer);
    engine_->server.forget(change.peer);
    on_ending(change, engine_->fetcher.lose(change.peer));
    mesh_->release(change.peer);
  }
  return !changes.empty();
}

void MeshService::deliver(int from, const Message& message) try {
  if (!cards_.contains(from)) return;
  MessageBody body = read_message(message, {INT_MAX, INT_MAX, largest_mesh_chunk});
  if (!hear(from, body)) dispatch(from, body);
} catch (const std::exception& error) {
  local_.log().warn(fmt::format("dropping the link to {}: {}", name_of(from), error.what()));
  disconnect(from, error.what());
}

bool MeshService::after_transfers() {
  const bool has_worked = attend();
  // The mesh wakes this thread for a message, but nothing does when a GPU or a coder is done.
  const bool must_poll = engine_->fetcher.is_receiving() || !engine_->server.is_idle();
  const Clock::duration longest =
      must_poll ? Clock::duration(coding_nap) : std::chrono::milliseconds(100);
  nap(std::chrono::ceil<std::chrono::microseconds>(
      std::clamp<Clock::duration>(time_to_rest(), coding_nap, longest)));
  return has_worked;
}

void MeshService::close_mesh() noexcept {
  mesh_->close(true);
  mesh_->take_changes();
  cards_.clear();
  engine_->service.muted = true;
  on_close();
}

bool MeshService::wind_up() noexcept try {
  close_mesh();
  engine_->server.drop_requests();
  engine_->service.mailbox.advance();
  return true;
} catch (const std::exception&) {
  return false;  // A GPU has faulted.
}

}  // namespace repliq::detail
