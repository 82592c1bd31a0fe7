#include <numeric>

#include "replication/fetch/server.hpp"

// The four ways in which a source hands bytes over. A part that none fills in stays declined.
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
    reply.parts[index] = {Outcome::sent, *lender, offset, found.bytes.size(), 0};
  }
}

void Server::send_payload(const Waiting& waiting, const Finds& finds, FetchReply& reply) {
  Pools& pools = *service_.local.pools;
  const auto staging = std::make_shared<PinnedSlot>();
  std::size_t used = 0;
  const auto room = [&] {
    if (staging->bytes().empty()) *staging = PinnedSlot(pools, total_bytes(waiting.request.parts));
    return staging->bytes().data() + used;
  };
  const bool may_go_in_place = pools.backend().is_host() && finds->size() == 1;

  for (std::size_t index = 0; index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack) continue;
    const auto delta = try_delta(found, waiting.request.parts[index].offset(), room);
    if (!delta && !may_go_in_place) {
      room();
      staging->download(found.bytes, service_.queue(found.replica), used);
    }
    const ChunkHeader header = delta.value_or(ChunkHeader{found.bytes.size()});
    reply.parts[index] = {Outcome::sent, no_rank, used, header.bytes, header.digest};
    used += header.bytes;
  }
  staging->wait_until_idle();

  service_.send(waiting.from, reply);
  if (used == 0) return;
  if (may_go_in_place && used == finds->front().bytes.size()) {
    service_.send_payload(waiting.from, finds->front().bytes, finds);
  } else {
    service_.send_payload(waiting.from, staging->bytes().first(used), staging);
  }
}

/// Says whether the reply is ready, which it is not while every slot is in use.
bool Server::copy_to_slot(const Waiting& waiting, const Finds& finds, FetchReply& reply) {
  Backend& backend = service_.local.backend();
  const Queue queue = service_.queue(0);
  if (!outbox_) {
    outbox_ = backend.export_memory(queue.device, exported_slots * slot_bytes);
    free_slots_.resize(outbox_->start ? exported_slots : 0);
    std::iota(free_slots_.begin(), free_slots_.end(), 0);
  }
  // A reader that has stopped keeps its slots, so the others do not wait for long.
  if (free_slots_.empty())
    return !outbox_->start || Clock::now() - waiting.since > service_.patience() / 8;

  std::size_t offset = free_slots_.back() * slot_bytes;
  for (std::size_t index = 0; index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack) continue;
    backend.copy(outbox_->start.get() + offset, queue.device, found.bytes,
                 found.pack->device_of(found.replica), queue);
    reply.parts[index] = {Outcome::sent, no_rank, offset, found.bytes.size(), 0};
    offset += round_up(found.bytes.size(), block_alignment);
  }
  service_.finish(queue);
  reply.place = free_slots_.back();
  reply.text = outbox_->handle;
  if (total_bytes(reply.parts) > 0) free_slots_.pop_back();
  return true;
}

void Server::send_by_nccl(const Waiting& waiting, const Finds& finds, FetchReply& reply) {
  GpuLinks::Turn turn = service_.fabric.transport->gpu_links()->try_turn();
  reply.place = static_cast<int>(finds->front().replica);
  GpuLinks::Exchange exchange{
      true, service_.queue(reply.place).device, waiting.from, waiting.request.device, {}};
  for (std::size_t index = 0; turn && index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack || !found.ready || found.replica != finds->front().replica) continue;
    reply.parts[index] = {Outcome::sent, no_rank, 0, found.bytes.size(), 0};
    exchange.buffers.push_back(found.bytes);
  }
  service_.send(waiting.from, reply);
  if (!exchange.buffers.empty()) service_.nccl.launch(std::move(exchange), std::move(turn), finds);
}

}  // namespace repliq::detail
