#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/wire.hpp"

// What the replication services of a group say to each other.
namespace repliq::detail {

enum class MessageKind : std::uint8_t {
  announcement,  ///< Writer to reader.
  report,        ///< Reader to writer.
  locate,        ///< Reader to owner: who is to serve me these packs?
  sources,       ///< The answer.
  request,       ///< Reader to source.
  reply,         ///< The answer, which payload may follow.
  sent,          ///< Source to reader: NCCL has sent it all, and was not aborted.
  patience,      ///< Source to reader: what you asked for is still on its way to me.
  slot_free,     ///< Reader to source: I have copied out of your exported memory.
  received,      ///< Reader to owner: these packs are now my bases for deltas.
};

inline MessageWriter begin_message(MessageKind kind) {
  MessageWriter writer;
  writer.put(kind);
  return writer;
}

inline constexpr std::uint64_t no_pack = 0;
inline constexpr std::int64_t no_rank = -1;

struct Query {
  std::uint64_t pack;
  std::uint64_t base;
  /// A source that turned out not to have it.
  std::int64_t avoid;
};

struct Assignment {
  std::uint64_t pack;
  std::int64_t source;
};

enum class Path : std::uint8_t {
  network,   ///< Through the endpoint, whole or as deltas.
  loan,      ///< Read in place, in a shared arena.
  exported,  ///< Copied out of the source's exported GPU memory.
  nccl,
};

template <class Part>
std::size_t total_bytes(const std::vector<Part>& parts) {
  std::size_t total = 0;
  for (const Part& part : parts) total += part.bytes;
  return total;
}

struct FetchRequest {
  /// Either whole packs, or one chunk of one.
  struct Part {
    std::uint64_t pack;
    std::uint64_t offset;
    std::uint64_t bytes;
    std::uint64_t base;
  };

  std::uint64_t ticket = 0;
  Path path = Path::network;
  /// Whether a thread is blocked on it.
  bool urgent = false;
  int device = 0;
  std::vector<Part> parts{};

  std::size_t bytes() const { return total_bytes(parts); }
  Message write() const {
    return begin_message(MessageKind::request)
        .put(ticket)
        .put(path)
        .put(urgent)
        .put(device)
        .put_list(parts)
        .take();
  }
  static FetchRequest read(MessageReader& reader) {
    return {reader.get<std::uint64_t>(), reader.get<Path>(), reader.get<bool>(), reader.get<int>(),
            reader.get_list<Part>()};
  }
};

struct FetchReply {
  enum class Form : std::uint64_t {
    missing,   ///< The source does not have the pack.
    declined,  ///< Not by this path, or not now.
    failed,    ///< The source is out of memory, as `text` says.
    whole,
    delta,
  };
  struct Part {
    Form form;
    /// Where it lies in the payload, the exported memory or the arena.
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
    /// A delta's digest, or the rank whose arena it is.
    std::uint64_t detail = 0;

    bool came() const noexcept { return form == Form::whole || form == Form::delta; }
  };

  std::uint64_t ticket = 0;
  /// The source's device for NCCL, or its slot of exported memory.
  int place = 0;
  /// The handle of that memory, or an error.
  std::string text{};
  std::vector<Part> parts{};

  std::size_t bytes() const { return total_bytes(parts); }
  Message write() const {
    return begin_message(MessageKind::reply)
        .put(ticket)
        .put(place)
        .put_text(text)
        .put_list(parts)
        .take();
  }
  static FetchReply read(MessageReader& reader) {
    return {reader.get<std::uint64_t>(), reader.get<int>(), std::string(reader.get_text()),
            reader.get_list<Part>()};
  }
};

}  // namespace repliq::detail
