#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "replication/service_context.hpp"

namespace repliq::detail {

/// Takes the digests of a commit from a pack's owner to a rank that serves followers. Announcements
/// cannot carry them, as a GPU may still be working them out.
class DigestExchange {
 public:
  void ask(ServiceContext& service, const Packs& packs);
  /// Says whether the message was about digests.
  bool hear(int from, const MessageBody& body);
  /// Sends those that have been asked for and are ready. Says whether there were any.
  bool answer(ServiceContext& service);

 private:
  std::map<std::uint64_t, std::weak_ptr<Pack>> asked_;
  /// For each rank, the packs that it is waiting to hear of.
  std::map<int, std::vector<std::uint64_t>> owed_;
};

}  // namespace repliq::detail
