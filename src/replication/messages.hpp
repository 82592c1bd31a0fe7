#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include <messages_generated.h>

#include "codec/chunk.hpp"
#include "core/boxes.hpp"
#include "core/schema.hpp"
#include "core/units.hpp"
#include "replication/log/version_log.hpp"

// The messages of messages.fbs, and the checks of what a peer puts in them.
namespace repliq::detail {

using FetchRequest = schema::FetchRequestT;
using FetchReply = schema::FetchReplyT;
using MessageBody = schema::BodyUnion;
using schema::Outcome;
using schema::Path;
using schema::Query;
using schema::ServedPart;
using schema::WantedPart;

inline constexpr std::uint64_t no_pack = 0;
inline constexpr int no_rank = -1;
inline constexpr std::size_t most_parts = 4096;

constexpr bool is_loan(Path path) { return path == Path::loan || path == Path::locked_loan; }

template <class Part>
std::size_t total_bytes(const std::vector<Part>& parts) {
  std::size_t total = 0;
  for (const Part& part : parts) total += part.bytes();
  return total;
}

inline ServedPart unserved(Outcome why) { return {why, 0, no_rank, 0, 0, 0}; }
inline ServedPart served(std::size_t offset, const ChunkHeader& header, int lender = no_rank) {
  return {Outcome::sent, static_cast<std::uint8_t>(header.coding), lender, offset, header.bytes,
          header.digest};
}
inline ChunkHeader header_of(const ServedPart& part) {
  return {part.bytes(), part.digest(), static_cast<Coding>(part.coding())};
}

template <class Body>
Message write_message(Body body) {
  schema::EnvelopeT envelope;
  envelope.body.Set(std::move(body));
  return encode(envelope);
}

/// A reader's report, and an announcement, as they travel.
schema::ReportT to_message(std::uint64_t store, const Report& report);
Report from_message(const schema::ReportT& message);
schema::AnnouncementT to_message(std::uint64_t store, const Announcement& announcement,
                                 Message manifest);
Announcement from_message(const schema::AnnouncementT& message);

/// Says that the request's last part is of a slice.
void add_cut(FetchRequest& request, const Cut& cut);
/// By the position of their parts, for a request that read_message has passed.
std::map<std::size_t, Cut> cuts_of(const FetchRequest& request);

/// What bounds the fields of one peer's messages.
struct PeerLimits {
  int ranks;
  int devices;
  /// For the parts of a request for the network together.
  std::size_t chunk_bytes;
};

/// Throws unless it follows the schema, and each field is within its limits.
MessageBody read_message(const Message& message, const PeerLimits& limits);
/// Throws unless a reply that was read so fits the request that it answers.
void check_reply(const FetchReply& reply, const FetchRequest& request);

}  // namespace repliq::detail
