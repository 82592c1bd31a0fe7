#include <algorithm>

#include "replication/fetch/queue.hpp"

namespace repliq::detail {

void FetchQueue::hear(FetchReply reply) {
  const auto answered = open_.extract(reply.ticket);
  if (!answered) fail(ErrorCode::transport, "a peer answered a request that is not open");
  const std::shared_ptr<PendingRequest>& pending = answered.mapped();
  check_reply(reply, pending->request);
  pending->reply = std::move(reply);
  note_life();
  const auto target_of = [&](std::size_t index) {
    const auto& [fetch, attempt] = pending->fetches[index];
    const WantedPart& part = pending->request.parts[index];
    // What is on its way must be received, but others may be reading its place by now. If there is
    // no memory to spare, it does no harm there either, as the bytes are the same.
    if (fetch->ended || fetch->attempt != attempt) {
      Block& spare = pending->spares.emplace_back(
          service_.local.pools->on(fetch->pack->device_of(fetch->replica))
              .try_allocate(part.bytes()));
      if (spare) return spare.bytes().first(part.bytes());
    }
    return Bytes(fetch->data + part.offset(), part.bytes());
  };

  std::function<bool()> done = [] { return true; };
  const std::size_t bytes = total_bytes(pending->reply.parts);
  if (pending->request.path == Path::network && bytes > 0) {
    const bool in_place = pending->fetches[0].first->replica == service_.local.host_replica() &&
                          pending->reply.parts.size() == 1 &&
                          bytes == pending->request.parts[0].bytes();
    pending->staging->shrink_to(in_place ? 0 : bytes);
    const Bytes room = in_place ? target_of(0) : pending->staging->bytes().first(bytes);
    const bool is_raw = bytes == total_bytes(pending->request.parts);
    came_small_ = keeps_coders_busy(bytes, total_bytes(pending->request.parts));
    pending->is_timed = link_.note_departure(is_raw, bytes, Clock::now());
    done = [receipt = service_.receive_payload(source_, room, pending)] { return receipt->done; };
  } else if (pending->request.path == Path::nccl && bytes > 0) {
    GpuLinks::Exchange exchange{
        false, service_.queue(pending->request.device).device, source_, pending->reply.place, {}};
    for (std::size_t index = 0; index < pending->reply.parts.size(); ++index) {
      if (pending->reply.parts[index].outcome() == Outcome::sent)
        exchange.buffers.push_back(target_of(index));
    }
    done = [this, pending,
            transfer =
                service_.nccl.launch(std::move(exchange), std::move(pending->turn), pending)] {
      if (!transfer->finished()) return false;
      transfer->throw_if_failed();
      return pending->confirmed || service_.muted;  // By then nobody wants the bytes.
    };
  }
  if (!pending->request.socket.empty()) map_descriptors(*pending);
  pending->turn = nullptr;
  arriving_.push_back({pending, std::move(done)});
}

bool FetchQueue::advance(const Arrival& arrival) {
  PendingRequest& pending = *arrival.pending;
  if (!pending.is_here) {
    if (!arrival.done()) return false;
    pending.is_here = true;
    if (pending.is_timed) link_.note_arrival(total_bytes(pending.reply.parts), Clock::now());
    start_decoding(pending);
  }
  bool is_decoded = true;
  for (const auto& job : pending.decodings) is_decoded &= !job || job->poll();
  return is_decoded;
}

void FetchQueue::start_decoding(PendingRequest& pending) {
  pending.decodings.resize(pending.fetches.size());
  for (std::size_t index = 0; index < pending.fetches.size(); ++index) {
    const auto& [fetch, attempt] = pending.fetches[index];
    const WantedPart& wanted = pending.request.parts[index];
    const ServedPart& part = pending.reply.parts[index];
    const ChunkHeader header = header_of(part);
    if (header.coding == Coding::raw || fetch->ended || fetch->attempt != attempt) continue;
    const Pack& pack = *fetch->pack;
    const Device device = pack.device_of(fetch->replica);
    const Base base = as_base(service_.bases->find_for(pack, wanted.base()), device);
    pending.decodings[index] = std::make_shared<CodingJob>(
        service_.fabric.coders,
        Chunk{{fetch->data + wanted.offset(), wanted.bytes()},
              device,
              pack.type,
              base.from(wanted.offset())},
        header, pending.staging->bytes().subspan(part.offset(), part.bytes()));
    std::erase_if(fetch->decodings, [](const auto& job) { return job.expired(); });
    fetch->decodings.push_back(pending.decodings[index]);
  }
}

void FetchQueue::land(PendingRequest& pending) {
  if (pending.request.coded && total_bytes(pending.reply.parts) > 0) {
    double seconds = pending.reply.seconds;
    for (const auto& job : pending.decodings) seconds += job ? job->seconds() : 0;
    link_.note_coding(pending.request.parts[0].base() != no_pack,
                      total_bytes(pending.request.parts), total_bytes(pending.reply.parts),
                      seconds);
  }
  std::vector<bool> placed(pending.fetches.size());
  for (std::size_t index = 0; index < placed.size(); ++index) {
    try {
      placed[index] = place(pending, index);
    } catch (const OutOfMemory&) {
      listener_.on_end(pending.fetches[index].first, std::current_exception());
    }
  }
  const Event written = service_.record(service_.queue(pending.fetches[0].first->replica));
  if (written) {
    uploads_.push_back(
        {written, std::move(pending.mapped),
         pending.reply.pieces.empty() ? std::nullopt : std::optional(pending.reply.ticket)});
  }
  pending.use.reset();

  for (std::size_t index = 0; index < placed.size(); ++index) {
    const std::shared_ptr<Fetch>& fetch = pending.fetches[index].first;
    fetch->arrival.ready = written;
    if (!placed[index]) continue;
    fetch->arrived += pending.request.parts[index].bytes();
    if (fetch->arrived == fetch->pack->bytes) listener_.on_arrival(fetch);
  }
}

bool FetchQueue::place(PendingRequest& pending, std::size_t index) {
  const std::shared_ptr<Fetch>& fetch = pending.fetches[index].first;
  const WantedPart& wanted = pending.request.parts[index];
  const ServedPart& part = pending.reply.parts[index];
  const Path path = pending.request.path;
  const bool came = part.outcome() == Outcome::sent;
  // Taken first, so that a loan which is no longer wanted is given back.
  std::shared_ptr<std::byte> loan;
  if (path == Path::loan && came)
    loan = service_.fabric.arena_of(part.lender()).accept(part.offset(), part.bytes());
  if (!pending.loans.empty()) loan = std::move(pending.loans[index]);
  if (fetch->ended || fetch->attempt != pending.fetches[index].second) return false;

  const auto start_again = [&] {
    take_on(fetch);
    return false;
  };
  if (part.outcome() == Outcome::missing) {
    listener_.on_missing(fetch);
    return false;
  }
  if (part.outcome() == Outcome::failed || part.outcome() == Outcome::unavailable) {
    const std::string message =
        fmt::format("{} cannot send array {}: {}", service_.members.name_of(source_),
                    quote(fetch->pack->array_name), pending.reply.text);
    listener_.on_refusal(fetch,
                         part.outcome() == Outcome::failed
                             ? std::make_exception_ptr(OutOfMemory(message))
                             : std::make_exception_ptr(Error(ErrorCode::transport, message)));
    return false;
  }
  fetch->network_only |= part.outcome() == Outcome::declined;
  if (!came || wanted.offset() != fetch->arrived || (path == Path::exported && !pending.mapped) ||
      (is_loan(path) && !loan))
    return start_again();

  const Queue queue = service_.queue(fetch->replica);
  fetch->is_relayed |= source_ != fetch->pack->owner && !service_.members.is_origin(source_);
  if (!pending.reply.slice_digests.empty())
    fetch->relayed_digest = pending.reply.slice_digests[index];
  if (is_loan(path)) {
    fetch->arrival.loan = std::move(loan);
    service_.local.traffic().shared_memory.count({1, 0, part.bytes()});
  } else if (path == Path::exported) {
    service_.local.backend().copy(fetch->data + wanted.offset(), queue.device,
                                  {pending.mapped.get() + part.offset(), part.bytes()},
                                  queue.device, queue);
    service_.local.traffic().exported_memory.count({1, 0, part.bytes()});
  } else if (path == Path::network) {
    const std::shared_ptr<CodingJob>& decoding = pending.decodings[index];
    CodedChunk chunk{header_of(part)};
    if (!decoding) {
      pending.staging->upload({fetch->data + wanted.offset(), wanted.bytes()}, queue,
                              part.offset());
    } else if (decoding->is_sound()) {
      chunk.payload = pending.staging->bytes().subspan(part.offset(), part.bytes());
      chunk.memory = pending.staging;
    } else {
      fetch->raw_only = true;
      return start_again();
    }
    if (pending.request.coded) {
      service_.remember({wanted.pack(), wanted.base(), wanted.offset(), wanted.bytes()},
                        fetch->pack, chunk);
    }
  }
  return true;
}

Descriptor FetchQueue::next_descriptor(const FetchReply& reply) {
  // Those of a request whose answer broke off may be ahead of it.
  while (auto received = socket_->receive()) {
    if (received->sender == static_cast<int>(reply.ticket)) return std::move(received->file);
  }
  fail(ErrorCode::other, "a descriptor has not arrived");
}

void FetchQueue::map_descriptors(PendingRequest& pending) try {
  const FetchReply& reply = pending.reply;
  if (reply.pieces.empty() && !reply.text.empty()) stop_mapping(reply.text);
  if (reply.pieces.empty() || !can_map_) return;
  if (pending.request.path == Path::exported) {
    pending.mapped = service_.local.backend().import_pieces(
        service_.queue(pending.request.device).device, reply.pieces,
        [&] { return next_descriptor(reply); });
    return;
  }
  std::vector<Descriptor> lenders_locks;
  std::vector<std::shared_ptr<SharedArena>> arenas;
  while (arenas.size() < reply.pieces.size()) {
    const int file = lenders_locks.emplace_back(next_descriptor(reply)).get();
    arenas.push_back(service_.local.pools->pinned_arenas().open(file));
  }
  arenas_ = std::move(arenas);
  pending.loans.resize(reply.parts.size());
  for (std::size_t index = 0; const ServedPart& part : reply.parts) {
    if (part.outcome() == Outcome::sent)
      pending.loans[index] = arenas_[part.lender()]->borrow_with_lock(part.offset(), part.bytes());
    ++index;
  }
} catch (const Error& error) {
  stop_mapping(error.what());
}

void FetchQueue::stop_mapping(std::string_view cause) {
  if (!std::exchange(can_map_, false)) return;
  socket_.reset();  // Descriptors that wait in it would keep the source's memory.
  service_.local.log().warn(
      fmt::format("staging fetches from {} through the host, as its memory cannot be mapped: {}",
                  service_.members.name_of(source_), cause));
}

}  // namespace repliq::detail
