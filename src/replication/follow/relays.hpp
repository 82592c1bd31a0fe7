#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "core/backoff.hpp"
#include "replication/messages.hpp"

namespace repliq::detail {

/// The other followers that a follower's server has named as sources, and which of them it has a
/// link to. It does no I/O.
class Relays {
 public:
  enum class State { unlinked, linked, shunned };
  struct Relay {
    schema::RelayT contact;
    State state = State::unlinked;
    /// When it was last named, or was shunned.
    Clock::time_point since{};
  };

  void learn(const schema::RelayT& contact, Clock::time_point now) {
    Relay& relay = relays_.try_emplace(contact.peer, Relay{contact}).first->second;
    if (relay.state != State::shunned) relay.since = now;
  }
  Relay* find(int peer) {
    const auto found = relays_.find(peer);
    return found != relays_.end() ? &found->second : nullptr;
  }
  bool is_on_same_node(int peer) const {
    const auto found = relays_.find(peer);
    return found != relays_.end() && found->second.contact.is_on_same_node;
  }

  /// Its link has ended, or was never opened.
  void note_end(int peer, bool has_failed, Clock::time_point now) {
    if (Relay* relay = find(peer))
      *relay = {relay->contact, has_failed ? State::shunned : State::unlinked, now};
  }
  /// Forgets those without a link that have not been named since `limit`.
  void forget_before(Clock::time_point limit) {
    std::erase_if(relays_, [&](const auto& entry) {
      return entry.second.state != State::linked && entry.second.since < limit;
    });
  }
  /// The one that was named longest ago comes first.
  std::vector<int> linked() const {
    std::vector<int> peers;
    for (const auto& [peer, relay] : relays_) {
      if (relay.state == State::linked) peers.push_back(peer);
    }
    std::ranges::sort(peers, {}, [&](int peer) { return relays_.at(peer).since; });
    return peers;
  }

 private:
  std::map<int, Relay> relays_;
};

}  // namespace repliq::detail
