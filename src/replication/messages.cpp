#include "replication/messages.hpp"

#include <algorithm>

#include "memory/block.hpp"

namespace repliq::detail {
namespace {

void require_field(bool is_sound, std::string_view what) {
  if (!is_sound) fail(ErrorCode::transport, "a peer sent a message with a wrong {}", what);
}

bool is_below(int value, int limit) { return value >= 0 && value < limit; }

bool has_aligned_lists(const schema::Envelope& stored) {
  if (const auto* body = stored.body_as_Announcement()) return is_aligned(body->wanted_versions());
  if (const auto* body = stored.body_as_Report())
    return is_aligned(body->pins()) && is_aligned(body->served()) && is_aligned(body->fetching());
  if (const auto* body = stored.body_as_Locate()) return is_aligned(body->queries());
  if (const auto* body = stored.body_as_Sources()) return is_aligned(body->assignments());
  if (const auto* body = stored.body_as_FetchRequest())
    return is_aligned(body->parts()) && is_aligned(body->cuts()) && is_aligned(body->axes());
  if (const auto* body = stored.body_as_FollowerBases()) return is_aligned(body->packs());
  if (const auto* body = stored.body_as_FetchReply())
    return is_aligned(body->parts()) && is_aligned(body->pieces()) &&
           is_aligned(body->slice_digests());
  if (const auto* body = stored.body_as_Received()) return is_aligned(body->packs());
  if (const auto* body = stored.body_as_DigestQuery()) return is_aligned(body->packs());
  if (const auto* body = stored.body_as_Digests())
    return is_aligned(body->packs()) && is_aligned(body->records());
  return true;
}

/// The entries of a list may all point at one text, and so unpack to far more than was sent.
bool unpacks_within(const schema::Envelope& stored, std::size_t bytes) {
  const schema::Sources* sources = stored.body_as_Sources();
  if (sources == nullptr || sources->relays() == nullptr) return true;
  std::size_t unpacked = 0;
  for (const schema::Relay* relay : *sources->relays())
    unpacked += flatbuffers::GetStringView(relay->address()).size();
  return unpacked <= bytes;
}

void check_request(const FetchRequest& request, const PeerLimits& limits) {
  require_field(request.path <= Path::MAX, "path");
  require_field(is_below(request.device, limits.devices), "device");
  require_field(!request.parts.empty() && request.parts.size() <= most_parts, "number of parts");
  std::size_t room = request.path == Path::network ? limits.chunk_bytes : unlimited / 2;
  for (const WantedPart& part : request.parts) {
    require_field(part.bytes() > 0 && part.bytes() <= room, "size");
    require_field(part.offset() <= unlimited / 2 && part.offset() % block_alignment == 0, "offset");
    room -= std::min(room, round_up(part.bytes(), block_alignment));
  }
  std::size_t axes = 0;
  for (const schema::CutRecord& cut : request.cuts) {
    require_field(cut.part() < request.parts.size(), "cut");
    axes += cut.axes();
  }
  require_field(axes == request.axes.size(), "number of axes");
}

}  // namespace

schema::ReportT to_message(std::uint64_t store, const Report& report) {
  const auto& [epoch, serial, head, left, pins, uses] = report;
  return {{}, store, epoch, serial, head, left, pins, uses.pins_head, uses.served, uses.fetching};
}

Report from_message(const schema::ReportT& message) {
  return {message.epoch, message.serial, message.head,
          message.left,  message.pins,   {message.pins_head, message.served, message.fetching}};
}

schema::AnnouncementT to_message(std::uint64_t store, const Announcement& announcement,
                                 Message manifest) {
  const auto& [epoch, serial, base, version, wanted] = announcement;
  const auto [below, versions] = wanted.value_or(Wanted{});
  return {{},
          store,
          epoch,
          serial,
          base,
          version,
          wanted.has_value(),
          below,
          versions,
          std::move(manifest)};
}

Announcement from_message(const schema::AnnouncementT& message) {
  Announcement announcement{message.epoch, message.serial, message.base, message.version};
  if (message.says_what_is_wanted)
    announcement.wanted = {message.wanted_below, message.wanted_versions};
  return announcement;
}

void add_cut(FetchRequest& request, const Cut& cut) {
  request.cuts.emplace_back(request.parts.size() - 1, cut.layout.axes.size(), cut.offset,
                            cut.layout.run_bytes);
  for (const auto [count, stride] : cut.layout.axes) request.axes.emplace_back(count, stride);
}

std::map<std::size_t, Cut> cuts_of(const FetchRequest& request) {
  std::map<std::size_t, Cut> cuts;
  auto axis = request.axes.begin();
  for (const schema::CutRecord& record : request.cuts) {
    Cut& cut = cuts[record.part()] = {record.offset(), {record.run_bytes(), {}}};
    for (; cut.layout.axes.size() < record.axes(); ++axis)
      cut.layout.axes.push_back({axis->count(), axis->stride()});
  }
  return cuts;
}

MessageBody read_message(const Message& message, const PeerLimits& limits) {
  const auto* stored = verified<schema::Envelope>(message);
  require_field(
      stored != nullptr && has_aligned_lists(*stored) && unpacks_within(*stored, message.size()),
      "layout");
  schema::EnvelopeT envelope;
  stored->UnPackTo(&envelope);
  MessageBody& body = envelope.body;
  require_field(body.value != nullptr, "kind");
  if (const auto* request = body.AsFetchRequest()) check_request(*request, limits);
  if (const auto* sources = body.AsSources()) {
    for (const schema::Assignment& each : sources->assignments)
      require_field(is_below(each.source(), limits.ranks), "source");
  }
  if (const auto* welcome = body.AsWelcome())
    require_field(welcome->lease_milliseconds >= 8, "lease");
  if (const auto* reply = body.AsFetchReply()) {
    require_field(is_below(reply->place, limits.devices), "place");
    require_field(reply->seconds >= 0 && reply->seconds < 1e9, "time");
  }
  return std::move(body);
}

void check_reply(const FetchReply& reply, const FetchRequest& request) {
  require_field(reply.parts.size() == request.parts.size(), "number of parts");
  require_field(reply.slice_digests.empty() || reply.slice_digests.size() == reply.parts.size(),
                "number of digests");
  std::size_t exported = 0;
  for (const std::uint64_t bytes : reply.pieces) {
    require_field(bytes <= unlimited / 2 - exported, "size");
    exported += bytes;
  }
  for (std::size_t index = 0, used = 0; index < reply.parts.size(); ++index) {
    const ServedPart& part = reply.parts[index];
    const WantedPart& wanted = request.parts[index];
    require_field(part.outcome() <= Outcome::MAX, "outcome");
    const std::size_t most = part.outcome() == Outcome::sent ? wanted.bytes() : 0;
    const Coding coding = header_of(part).coding;
    const bool may_be_coded = request.coded && request.path == Path::network;
    require_field(coding == Coding::raw || (may_be_coded && coding == Coding::planes) ||
                      (may_be_coded && coding == Coding::steps && wanted.base() != no_pack),
                  "coding");
    require_field(
        coding == Coding::raw ? part.bytes() == most : part.bytes() > 0 && part.bytes() < most,
        "size");
    if (part.bytes() == 0) continue;
    if (request.path == Path::network) require_field(part.offset() == used, "offset");
    if (request.path == Path::exported)
      require_field(part.bytes() <= exported && part.offset() <= exported - part.bytes(), "offset");
    if (request.path == Path::locked_loan)
      require_field(is_below(part.lender(), static_cast<int>(reply.pieces.size())), "lender");
    used += part.bytes();
  }
}

}  // namespace repliq::detail
