#include <algorithm>

#include "store/delta/coder.hpp"
#include "store/lazy/link.hpp"

namespace repliq::detail {

using Form = FetchReply::Form;

void Link::hear(FetchReply reply) {
  const std::shared_ptr<Ask> ask = asks_.at(reply.ticket);
  asks_.erase(reply.ticket);
  ask->reply = std::move(reply);
  note_life();
  const auto target_of = [&](std::size_t index) {
    const auto& [fetch, attempt] = ask->fetches[index];
    const FetchRequest::Part& part = ask->request.parts[index];
    // What is on its way must be received, but others may be reading its place by now. If there is
    // no memory to spare, it does no harm there either, as the bytes are the same.
    if (fetch->ended || fetch->attempt != attempt) {
      Block& spare =
          ask->spares.emplace_back(depot_.runtime.pools->on(fetch->pack->device_of(fetch->replica))
                                       .try_allocate(part.bytes));
      if (spare) return spare.bytes().first(part.bytes);
    }
    return Bytes(fetch->data + part.offset, part.bytes);
  };

  std::function<bool()> done = [] { return true; };
  if (ask->request.path == Path::mpi && ask->reply.bytes() > 0) {
    ask->in_place = depot_.runtime.backend().is_host() && ask->reply.parts.size() == 1 &&
                    ask->reply.parts[0].form == Form::whole;
    const Bytes room =
        ask->in_place ? target_of(0) : ask->staging.bytes().first(ask->reply.bytes());
    done = [passage = depot_.mailbox.receive_parcel(source_, room, ask)] { return passage->done; };
  } else if (ask->request.path == Path::nccl && ask->reply.bytes() > 0) {
    GpuLinks::Exchange exchange{
        false, depot_.queue(ask->request.device).device, source_, ask->reply.place, {}};
    for (std::size_t index = 0; index < ask->reply.parts.size(); ++index) {
      if (ask->reply.parts[index].came()) exchange.buffers.push_back(target_of(index));
    }
    done = [this, ask, over = depot_.exchange(std::move(exchange), std::move(ask->turn), ask)] {
      if (!Depot::is_over(over)) return false;
      over.get();
      return ask->confirmed || depot_.closing;  // By then nobody wants the bytes.
    };
  }
  ask->turn = nullptr;
  landings_.push_back({ask, std::move(done)});
}

void Link::land(Ask& ask) {
  std::vector<bool> placed(ask.fetches.size());
  for (std::size_t index = 0; index < placed.size(); ++index) {
    try {
      placed[index] = place(ask, index);
    } catch (const OutOfMemory&) {
      listener_.on_end(ask.fetches[index].first, std::current_exception());
    }
  }
  depot_.finish(depot_.queue(ask.request.device));
  ask.use.reset();
  if (ask.request.path == Path::exported && ask.reply.bytes() > 0) {
    depot_.send(source_, letter(LetterKind::slot_free).put(ask.reply.place).take());
  }

  for (std::size_t index = 0; index < placed.size(); ++index) {
    const std::shared_ptr<Fetch>& fetch = ask.fetches[index].first;
    if (!placed[index]) continue;
    fetch->arrived += ask.request.parts[index].bytes;
    if (fetch->arrived == fetch->pack->bytes) listener_.on_arrival(fetch);
  }
}

bool Link::place(Ask& ask, std::size_t index) {
  Runtime& runtime = depot_.runtime;
  const std::shared_ptr<Fetch>& fetch = ask.fetches[index].first;
  const FetchRequest::Part& wanted = ask.request.parts[index];
  const FetchReply::Part& part = ask.reply.parts.at(index);
  const Path path = ask.request.path;
  const auto lender = static_cast<int>(part.detail);
  // Taken first, so that a loan which is no longer wanted is given back.
  std::shared_ptr<std::byte> loan =
      path == Path::loan && part.came() ? runtime.arena_of(lender).accept(part.offset) : nullptr;
  if (fetch->ended || fetch->attempt != ask.fetches[index].second) return false;

  const auto start_again = [&] {
    take_on(fetch);
    return false;
  };
  if (part.form == Form::missing) {
    listener_.on_missing(fetch);
    return false;
  }
  if (part.form == Form::failed) {
    throw OutOfMemory(fmt::format("rank {} cannot send an array: {}", source_, ask.reply.text));
  }
  const std::byte* from =
      path == Path::exported && part.came() ? import_for(ask) : ask.staging.data();
  fetch->mpi_only |= part.form == Form::declined;
  if (!part.came() || wanted.offset != fetch->arrived ||
      (path == Path::exported && from == nullptr)) {
    return start_again();
  }

  const Queue queue = depot_.queue(fetch->replica);
  if (path == Path::loan) {
    fetch->arrival.loan = std::move(loan);
    fetch->arrival.lender = lender;
    runtime.traffic.shared_memory.count({1, 0, wanted.bytes});
  } else if (part.form == Form::delta) {
    if (!DeltaCoder(*runtime.pools, queue.device, wanted.bytes)
             .apply({fetch->data + wanted.offset, wanted.bytes},
                    fetch->base->replicas[fetch->replica].data() + wanted.offset,
                    fetch->pack->element_bytes, {from + part.offset, part.bytes}, part.detail)) {
      ++runtime.traffic.deltas_rejected;
      fetch->base = nullptr;
      return start_again();
    }
    runtime.traffic.bytes_saved_by_deltas += wanted.bytes - part.bytes;
  } else if (path != Path::nccl && !ask.in_place) {
    runtime.backend().copy(fetch->data + wanted.offset, queue.device,
                           {from + part.offset, part.bytes},
                           path == Path::exported ? queue.device : Device{}, queue);
    if (path == Path::exported) runtime.traffic.exported_memory.count({1, 0, part.bytes});
  }
  if (wanted.base != no_pack)
    fetch->dense_chunks = part.form == Form::delta ? 0 : fetch->dense_chunks + 1;
  return true;
}

std::byte* Link::import_for(const Ask& ask) {
  const Device device = depot_.queue(ask.request.device).device;
  std::shared_ptr<std::byte>& memory = imports_[device.ordinal()];
  if (!memory && can_import_) {
    memory = depot_.runtime.backend().import_memory(device, ask.reply.text);
    can_import_ = memory != nullptr;
    if (!can_import_) {
      depot_.runtime.job.log().about(device).warn(fmt::format(
          "staging fetches from rank {} through the host, as CUDA cannot open its GPU's memory",
          source_));
    }
  }
  return memory.get();
}

}  // namespace repliq::detail
