#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <handshake_generated.h>

#include "core/wire.hpp"

namespace repliq::detail {

/// Rises with every change to a message that can cross TCP, those of collective calls included.
inline constexpr std::uint32_t protocol_version = 1;

/// The limit on a Hello and on a Card.
inline constexpr std::size_t largest_hello = 16 << 10;
/// The limit on a Reply, which may have every rank's card.
inline constexpr std::size_t largest_reply = 256 << 20;

using Card = schema::CardT;
using Hello = schema::HelloT;
using Reply = schema::ReplyT;
using schema::Purpose;
using schema::Verdict;

inline std::string describe_protocols(int rank, std::uint32_t version, int other,
                                      std::uint32_t other_version) {
  return fmt::format(
      "rank {} speaks version {} of repliq's protocol, and rank {} version {}; install one release "
      "everywhere",
      rank, version, other, other_version);
}

template <class Table>
Message encode(const Table& table) {
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(Table::TableType::Pack(builder, &table));
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

/// Throws unless `message` is a well-formed table of at most `limit` bytes.
template <class Table>
Table decode(const Message& message, std::size_t limit) {
  using Stored = typename Table::TableType;
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(message.data());
  if (message.size() > limit ||
      !flatbuffers::Verifier(bytes, message.size()).VerifyBuffer<Stored>(nullptr))
    fail(ErrorCode::mismatch, "a peer sent something that is not repliq's handshake");
  const Stored& stored = *flatbuffers::GetRoot<Stored>(bytes);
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
