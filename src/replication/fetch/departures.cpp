#include "replication/fetch/departures.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "device/host/kernels.hpp"

namespace repliq::detail {

void Departures::add(int to, const FetchRequest& request, const Finds& finds, FetchReply reply) {
  Departure departure{std::move(reply), finds, std::make_shared<Load>(loads_, to)};
  departure.encodings.resize(finds->size());
  const bool codes = request.coded && service_.local.settings.deltas != Deltas::off;
  for (std::size_t index = 0; index < finds->size(); ++index) {
    Found& found = (*finds)[index];
    if (found.cut) {
      found.memory = gather(found.pack, *found.cut, request.parts[index]);
      found.bytes = {found.memory.get(), request.parts[index].bytes()};
    }
    if (!codes || !found.pack || found.bytes.size() < least_coded_bytes) continue;
    departure.encodings[index] = encoding_for(to, request.parts[index], found);
    if (!found.pack) departure.reply.parts[index] = unserved(Outcome::missing);
  }
  by_reader_[to].push_back(std::move(departure));
}

std::shared_ptr<std::byte> Departures::gather(const std::shared_ptr<Pack>& whole, const Cut& cut,
                                              const WantedPart& part) const {
  std::byte* const start = whole->replicas.back().data() + cut.offset;
  if (cut.layout.axes.empty() && cut.offset % block_alignment == 0)
    return {whole, start + part.offset()};
  const auto block = std::make_shared<Block>(service_.local.pools->pinned().allocate(part.bytes()));
  std::byte* next = block->data();
  for_each_run_in(cut.layout, part.offset(), part.bytes(),
                  [&](std::int64_t offset, std::size_t bytes) {
                    std::memcpy(std::exchange(next, next + bytes), start + offset, bytes);
                  });
  return {block, block->data()};
}

Base Departures::base_for(const WantedPart& part, const Found& found, Device device) const {
  if (part.base() == no_pack) return {};
  const auto older =
      service_.bases->find_for(*found.pack, part.base() - (found.cut ? found.cut->key() : 0));
  const Base base = as_base(older, device);
  if (!found.cut) return base.from(part.offset());
  return base.start && done(base.ready) ? Base{gather(older, *found.cut, part)} : Base{};
}

std::shared_ptr<Departures::Encoding> Departures::encoding_for(int to, const WantedPart& part,
                                                               Found& found) {
  CodedChunks::Key key{part.pack(), part.base(), part.offset(), part.bytes()};
  const Device device = found.pack->device_of(found.replica);
  auto encoding = std::make_shared<Encoding>();
  std::optional<CodedChunk> known = service_.coded->find(key);
  const Base base = known ? Base{} : base_for(part, found, device);
  if (!known && !base.start && part.base() != no_pack) {
    // The owner named this relay because it had the base, and has that itself.
    if (!service_.members.answers_for(*found.pack) && !service_.members.on_this_node(to)) {
      found = {};
      return nullptr;
    }
    key.base = no_pack;
    known = service_.coded->find(key);
  }
  if (known) {
    encoding->result = *known;
    return encoding;
  }
  if (auto begun = under_way_[key].lock()) return begun;

  encoding->out = service_.local.pools->pinned().try_allocate(part.bytes());
  if (!encoding->out) {
    under_way_.erase(key);
    return nullptr;
  }
  encoding->key = key;
  encoding->values = found;
  // On a GPU it follows the upload of values that are still arriving, on the same lane.
  encoding->job.emplace(service_.fabric.coders, Chunk{found.bytes, device, found.pack->type, base},
                        nullptr, encoding->out.bytes());
  under_way_[key] = encoding;
  return encoding;
}

bool Departures::poll(Encoding& encoding) {
  if (!encoding.job) return true;
  if (!encoding.job->poll()) return false;
  CodedChunk& result = encoding.result;
  result.header = encoding.job->header();
  encoding.seconds = encoding.job->seconds();
  encoding.job.reset();
  went_small_ = keeps_coders_busy(result.header.bytes, encoding.key.bytes);
  if (result.header.coding != Coding::raw) {
    const Block unused = encoding.out.split(result.header.bytes);
    result.payload = encoding.out.bytes().first(result.header.bytes);
    result.memory = std::make_shared<Block>(std::move(encoding.out));
  }
  encoding.out = {};
  under_way_.erase(encoding.key);
  service_.remember(encoding.key, encoding.values.pack, result);
  return true;
}

void Departures::lay_out(Departure& departure) try {
  std::vector<ServedPart>& parts = departure.reply.parts;
  const std::vector<Found>& finds = *departure.finds;
  const auto coded_at = [&](std::size_t index) {
    const std::shared_ptr<Encoding>& encoding = departure.encodings[index];
    return encoding && encoding->result.header.coding != Coding::raw ? &encoding->result : nullptr;
  };
  std::size_t used = 0;
  for (std::size_t index = 0; index < parts.size(); ++index) {
    if (!finds[index].pack) continue;
    const CodedChunk* coded = coded_at(index);
    parts[index] = served(used, coded ? coded->header : ChunkHeader{finds[index].bytes.size()});
    used += parts[index].bytes();
    if (departure.encodings[index]) departure.reply.seconds += departure.encodings[index]->seconds;
  }
  if (used == 0) return;

  if (parts.size() == 1 && coded_at(0) != nullptr) {
    departure.payload = coded_at(0)->payload;
    departure.memory = coded_at(0)->memory;
  } else if (parts.size() == 1 && finds[0].replica == service_.local.host_replica()) {
    departure.payload = finds[0].bytes;
    departure.memory = departure.finds;
  } else {
    PinnedSlot& staging = *departure.staging = PinnedSlot(*service_.local.pools, used);
    for (std::size_t index = 0; index < parts.size(); ++index) {
      if (const CodedChunk* coded = coded_at(index)) {
        staging.download(coded->payload, {}, parts[index].offset());
      } else if (const Found& found = finds[index]; found.pack) {
        staging.download(found.bytes, service_.queue(found.replica), parts[index].offset());
      }
    }
    departure.payload = staging.bytes().first(used);
    departure.memory = departure.staging;
  }
} catch (const OutOfMemory& error) {
  departure.reply.text = error.what();
  std::ranges::fill(departure.reply.parts, unserved(Outcome::failed));
}

bool Departures::step() {
  bool busy = false;
  for (auto& [to, queue] : by_reader_) {
    for (Departure& departure : queue) {
      if (departure.is_laid_out) continue;
      bool is_coded = true;
      for (const auto& encoding : departure.encodings) is_coded &= !encoding || poll(*encoding);
      if (is_coded) lay_out(departure);
      departure.is_laid_out = is_coded;
    }
    for (; !queue.empty() && queue.front().is_laid_out; queue.pop_front()) {
      const Departure& departure = queue.front();
      busy = true;
      if (!departure.staging->idle()) break;
      service_.send(to, departure.reply);
      if (departure.payload.empty()) continue;
      departure.load->memory = departure.memory;
      service_.send_payload(to, departure.payload, departure.load);
    }
  }
  std::erase_if(by_reader_, [](const auto& entry) { return entry.second.empty(); });
  return busy;
}

bool Departures::has_room_for(int to) const {
  // Every reader may have two under way, so that those which have stopped hold up nobody.
  constexpr std::size_t most_for_all = 128;
  const auto own = loads_->by_reader.find(to);
  const std::size_t count = own != loads_->by_reader.end() ? own->second : 0;
  return count < 2 || (loads_->total < most_for_all && count < 2 * LinkChoice::widest_window);
}

void Departures::forget(int to) {
  for (const Departure& departure : by_reader_[to]) departure.staging->wait_until_idle();
  by_reader_.erase(to);
  std::erase_if(under_way_, [](const auto& entry) { return entry.second.expired(); });
}

void Departures::clear() {
  for (const auto& [to, queue] : by_reader_) {
    for (const Departure& departure : queue) departure.staging->wait_until_idle();
  }
  by_reader_.clear();
  under_way_.clear();
}

}  // namespace repliq::detail
