#include "group/arena_exchange.hpp"

#include <algorithm>
#include <optional>

#include "net/descriptor_socket.hpp"

namespace repliq::detail {
namespace {

/// Puts each rank in the first domain whose members it can all read and be read by.
std::vector<int> form_domains(const std::vector<std::vector<int>>& readable) {
  const auto reads = [&](int reader, int owner) {
    return std::binary_search(readable[reader].begin(), readable[reader].end(), owner);
  };
  std::vector<int> domain_of;
  std::vector<std::vector<int>> members(readable.size());
  for (int rank = 0; rank < std::ssize(readable); ++rank) {
    const auto mutual = [&](int other) { return reads(rank, other) && reads(other, rank); };
    const auto welcomes = [&](int lowest) {
      return !members[lowest].empty() &&
             std::all_of(members[lowest].begin(), members[lowest].end(), mutual);
    };
    const auto found = std::find_if(readable[rank].begin(), readable[rank].end(), welcomes);
    domain_of.push_back(found == readable[rank].end() ? rank : *found);
    members[domain_of.back()].push_back(rank);
  }
  return domain_of;
}

}  // namespace

SharedMemory exchange_arenas(Call& call, const Log& log, bool willing, bool has_gpus,
                             std::shared_ptr<SharedArena> own) {
  const std::vector<int>& node_ranks = call.peers().node_ranks();
  std::string obstacle;
  const auto tolerate = [&](const auto& step) {
    try {
      step();
    } catch (const std::exception& error) {
      obstacle = error.what();
    }
  };

  SharedMemory shared;
  std::optional<DescriptorSocket> socket;
  if (willing && node_ranks.size() > 1) {
    tolerate([&] {
      shared.own = own ? std::move(own) : SharedArena::create(node_ranks.size());
      socket.emplace();
    });
  }
  const std::vector<Message> offers = call.all_gather(
      MessageWriter().put(has_gpus).put_text(socket ? socket->address() : "").take());
  for (const int rank : node_ranks) {
    MessageReader offer(offers[rank]);
    if (!socket || rank == call.rank() || offer.get<bool>() != has_gpus) continue;
    const std::string address(offer.get_text());
    if (address.empty()) continue;
    tolerate([&] { DescriptorSocket::send(address, call.rank(), shared.own->descriptor()); });
  }
  call.agree();

  while (auto received = socket ? socket->receive() : std::nullopt) {
    if (!std::binary_search(node_ranks.begin(), node_ranks.end(), received->sender)) continue;
    tolerate([&] {
      shared.others.emplace(received->sender, SharedArena::open(std::move(received->file)));
    });
  }
  std::vector<int> opened;
  for (const auto& entry : shared.others) opened.push_back(entry.first);
  std::vector<std::vector<int>> readable;
  for (const Message& message : call.all_gather(MessageWriter().put_list(opened).take())) {
    readable.push_back(MessageReader(message).get_list<int>());
  }

  shared.domain_of = form_domains(readable);
  for (int rank = 0; rank < call.ranks(); ++rank) {
    const bool is_apart = MessageReader(offers[rank]).get<bool>();
    shared.device_domain_of.push_back(is_apart ? rank : shared.domain_of[rank]);
  }
  std::erase_if(shared.others, [&](const auto& entry) {
    return shared.domain_of[entry.first] != shared.domain_of[call.rank()];
  });
  if (shared.others.empty()) shared.own = nullptr;
  if (!obstacle.empty()) {
    log.warn(
        "cannot share memory with every rank of this node, so the network will carry a copy: " +
        obstacle);
  }
  return shared;
}

}  // namespace repliq::detail
