#include <algorithm>

#include "net/descriptor_socket.hpp"
#include "replication/fetch/server.hpp"

// The ways in which a source hands bytes over without its endpoint. A part that none fills in
// stays declined.
namespace repliq::detail {

void Server::lend(const Finds& finds, FetchReply& reply) {
  for (std::size_t index = 0; index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack) continue;
    // Memory from before the group was made may lie in none of its arenas.
    const std::optional<int> lender = service_.fabric.owner_of_arena(found.bytes.data());
    if (!lender) continue;
    SharedArena& arena = service_.fabric.arena_of(*lender);
    const std::size_t offset = arena.offset_of(found.bytes.data());
    arena.lend(offset);
    reply.parts[index] = served(offset, {found.bytes.size()}, *lender);
  }
}

void Server::lend_with_locks(const FetchRequest& request, const Finds& finds,
                             FetchReply& reply) try {
  std::vector<std::shared_ptr<SharedArena>> arenas;
  std::vector<std::unique_ptr<BlockLocks>> locks;
  std::vector<ServedPart> parts = reply.parts;
  for (std::size_t index = 0; index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack || found.bytes.size() != found.pack->bytes) continue;
    const auto arena = service_.local.pools->pinned_arenas().holding(found.bytes.data());
    if (!arena) continue;
    const auto lender = static_cast<int>(std::ranges::find(arenas, arena) - arenas.begin());
    if (lender == std::ssize(arenas)) {
      locks.push_back(arenas.emplace_back(arena)->new_locks());
      reply.pieces.push_back(0);
    }
    const std::size_t offset = arena->offset_of(found.bytes.data());
    locks[lender]->lock(offset, found.bytes.size());
    reply.pieces[lender] += found.bytes.size();
    parts[index] = served(offset, {found.bytes.size()}, lender);
  }
  for (const auto& each : locks)
    DescriptorSocket::send(request.socket, static_cast<int>(reply.ticket), each->descriptor());
  reply.parts = std::move(parts);
} catch (const Error& error) {
  reply.pieces.clear();
  reply.text = error.what();
}

void Server::export_pieces(const Waiting& waiting, const Finds& finds, FetchReply& reply) try {
  Backend& backend = service_.local.backend();
  std::vector<std::size_t> by_address;
  for (std::size_t index = 0; index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (found.pack && found.replica != found.pack->host_replica()) by_address.push_back(index);
  }
  std::ranges::sort(by_address, {}, [&](std::size_t at) { return (*finds)[at].bytes.data(); });

  // The reader maps the pieces end to end, which keeps neighbours together.
  const std::byte* covered = nullptr;
  std::size_t total = 0;
  std::vector<ServedPart> parts = reply.parts;
  for (const std::size_t index : by_address) {
    const Found& found = (*finds)[index];
    const Device device = found.pack->device_of(found.replica);
    const std::byte* const start = found.bytes.data();
    while (covered < start + found.bytes.size()) {
      const HeapPiece piece = backend.piece_at(device, std::max(covered, start));
      DescriptorSocket::send(waiting.request.socket, static_cast<int>(reply.ticket),
                             backend.export_piece(device, piece).get());
      reply.pieces.push_back(piece.bytes);
      total += piece.bytes;
      covered = piece.start + piece.bytes;
    }
    parts[index] = served(total - (covered - start), {found.bytes.size()});
  }
  if (total > 0) exported_[{waiting.from, reply.ticket}] = finds;
  reply.parts = std::move(parts);
} catch (const Error& error) {
  reply.pieces.clear();
  reply.text = error.what();
}

void Server::send_by_nccl(const Waiting& waiting, const Finds& finds, FetchReply& reply) {
  GpuLinks::Turn turn = service_.fabric.devices.transport->gpu_links()->try_turn();
  reply.place = static_cast<int>(finds->front().replica % service_.local.replica_count());
  GpuLinks::Exchange exchange{
      true, service_.queue(reply.place).device, waiting.from, waiting.request.device, {}};
  for (std::size_t index = 0; turn && index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack || !found.ready || static_cast<int>(found.replica) != reply.place) continue;
    reply.parts[index] = served(0, {found.bytes.size()});
    exchange.buffers.push_back(found.bytes);
  }
  service_.send(waiting.from, reply);
  if (!exchange.buffers.empty()) service_.nccl.launch(std::move(exchange), std::move(turn), finds);
}

}  // namespace repliq::detail
