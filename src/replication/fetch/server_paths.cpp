#include <numeric>
#include <set>

#include "replication/fetch/server.hpp"

// The four ways in which a source hands bytes over. A part that none fills in stays declined.
namespace repliq::detail {

void Server::lend(const Finds& finds, FetchReply& reply) {
  for (std::size_t index = 0; index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack) continue;
    const Pack::Replica& replica = found.pack->replicas[0];
    const int lender = replica.loan ? replica.lender : service_.group.rank();
    SharedArena& arena = service_.fabric.arena_of(lender);
    const std::size_t offset = arena.offset_of(replica.data());
    arena.lend(offset);
    reply.parts[index] = {FetchReply::Form::whole, offset, found.bytes.size(),
                          static_cast<std::uint64_t>(lender)};
  }
}

void Server::send_payload(const Waiting& waiting, const Finds& finds, FetchReply& reply) {
  Pools& pools = *service_.local.pools;
  const auto staging = std::make_shared<Block>();
  std::size_t used = 0;
  const auto room = [&] {
    if (!*staging) *staging = pools.pinned().allocate(waiting.request.bytes());
    return staging->data() + used;
  };
  const bool may_go_in_place = pools.backend().is_host() && finds->size() == 1;
  std::vector<std::size_t> copied;

  for (std::size_t index = 0; index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack) continue;
    const auto delta = try_delta(found, waiting.request.parts[index].offset, room);
    reply.parts[index] =
        delta ? FetchReply::Part{FetchReply::Form::delta, used, delta->bytes, delta->digest}
              : FetchReply::Part{FetchReply::Form::whole, used, found.bytes.size()};
    if (!delta && !may_go_in_place) {
      room();
      copied.push_back(index);
    }
    used += reply.parts[index].bytes;
  }
  // Nothing can run out of memory from here on, with copies in flight.
  std::set<std::size_t> devices;
  for (const std::size_t index : copied) {
    const Found& found = (*finds)[index];
    const Queue queue = service_.queue(*devices.insert(found.replica).first);
    pools.backend().copy(staging->data() + reply.parts[index].offset, Device{}, found.bytes,
                         queue.device, queue);
  }
  for (const std::size_t device : devices) service_.finish(service_.queue(device));

  service_.send(waiting.from, reply.write());
  if (may_go_in_place && reply.parts[0].form == FetchReply::Form::whole) {
    service_.send_payload(waiting.from, finds->front().bytes, finds);
  } else if (used > 0) {
    service_.send_payload(waiting.from, staging->bytes().first(used), staging);
  }
}

/// Says whether the reply is ready, which it is not while every slot is in use.
bool Server::copy_to_slot(const Waiting& waiting, const Finds& finds, FetchReply& reply) {
  Backend& backend = service_.local.backend();
  const Queue queue = service_.queue(0);
  if (!outbox_) {
    constexpr int slots = 8;
    outbox_ = backend.export_memory(queue.device, slots * ServiceContext::slot_bytes);
    free_slots_.resize(outbox_->start ? slots : 0);
    std::iota(free_slots_.begin(), free_slots_.end(), 0);
  }
  // A reader that has stopped keeps its slots, so the others do not wait for long.
  if (free_slots_.empty())
    return !outbox_->start || Clock::now() - waiting.since > service_.patience() / 8;

  std::size_t offset = free_slots_.back() * ServiceContext::slot_bytes;
  for (std::size_t index = 0; index < finds->size(); ++index) {
    const Found& found = (*finds)[index];
    if (!found.pack) continue;
    backend.copy(outbox_->start.get() + offset, queue.device, found.bytes,
                 found.pack->device_of(found.replica), queue);
    reply.parts[index] = {FetchReply::Form::whole, offset, found.bytes.size()};
    offset += round_up(found.bytes.size(), block_alignment);
  }
  service_.finish(queue);
  reply.place = free_slots_.back();
  reply.text = outbox_->handle;
  if (reply.bytes() > 0) free_slots_.pop_back();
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
    reply.parts[index] = {FetchReply::Form::whole, 0, found.bytes.size()};
    exchange.buffers.push_back(found.bytes);
  }
  service_.send(waiting.from, reply.write());
  if (!exchange.buffers.empty()) service_.nccl.launch(std::move(exchange), std::move(turn), finds);
}

}  // namespace repliq::detail
