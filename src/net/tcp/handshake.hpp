#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <handshake_generated.h>

#include "core/schema.hpp"

namespace repliq::detail {

/// Rises with every change to a message that can cross TCP, those of collective calls included.
inline constexpr std::uint32_t protocol_version = 9;

/// The limit on a Hello and on a Card.
inline constexpr std::size_t largest_hello = 16 << 10;
/// The limit on a Reply, which may have every rank's card.
inline constexpr std::size_t largest_reply = 256 << 20;

using Card = schema::CardT;
using Hello = schema::HelloT;
using Reply = schema::ReplyT;
using schema::Purpose;
using schema::Verdict;

/// A new card, which has no address yet.
Card introduce_this_process(std::uint32_t protocol = protocol_version);

inline std::string describe_protocols(int rank, std::uint32_t version, int other,
                                      std::uint32_t other_version) {
  return fmt::format(
      "rank {} speaks version {} of repliq's protocol, and rank {} version {}; install one release "
      "everywhere",
      rank, version, other, other_version);
}

/// Throws unless `message` is a well-formed table of at most `limit` bytes.
template <class Table>
Table decode(const Message& message, std::size_t limit) {
  const auto* found = verified<typename Table::TableType>(message);
  if (message.size() > limit || found == nullptr)
    fail(ErrorCode::mismatch, "a peer sent something that is not repliq's handshake");
  const auto& stored = *found;
  if constexpr (std::is_same_v<Table, Reply>) {
    // The entries of a list may all point at one string, and so unpack to far more than was sent.
    std::size_t unpacked = 0;
    for (flatbuffers::uoffset_t i = 0; stored.cards() != nullptr && i < stored.cards()->size(); ++i)
      unpacked += stored.cards()->Get(i)->size();
    if (unpacked > message.size()) fail(ErrorCode::mismatch, "a peer's list of ranks is damaged");
  }
  Table table;
  stored.UnPackTo(&table);
  return table;
}

}  // namespace repliq::detail
