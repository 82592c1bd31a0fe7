#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <optional>
#include <string>

#include <repliq/error.hpp>

#include "comm/channel.hpp"
#include "core/wire.hpp"

namespace repliq::detail {

/// A short message outside the order of collective calls. Only slow or failing calls send any.
struct Notice {
  enum class Kind : std::uint8_t {
    roll_call,  ///< Who is inside a collective call? From a Vigil: are you there?
    present,    ///< I am, and last moved data `idle` ago. `text` is what my caller owes.
    alarm,      ///< Stop waiting for this step: my part of it failed.
    fatal,      ///< The context has failed, with `code`, for the reason in `text`.
  };

  Kind kind;
  /// The collective call that it is about.
  std::uint64_t call = 0;
  std::chrono::milliseconds idle{};
  ErrorCode code = ErrorCode::other;
  std::string text{};
  int sender = 0;
};

/// Sends and receives notices, and never waits long for another rank. One thread at a time.
class Notices {
 public:
  Notices(const Channel& channel, Tag tag) : channel_(channel), tag_(tag) {}
  ~Notices();
  Notices(const Notices&) = delete;
  Notices& operator=(const Notices&) = delete;

  void send(const Notice& notice, int to);
  void send_to_others(const Notice& notice);
  /// Tells all others of a failure, and waits a moment for the notices to leave.
  void report(const FatalError& failure);
  std::optional<Notice> poll();
  /// Drives the sends, and says whether all have left.
  bool flushed();

 private:
  struct Outgoing {
    Message message;
    Request request;
  };

  const Channel& channel_;
  Tag tag_;
  std::list<Outgoing> outgoing_;
};

}  // namespace repliq::detail
