#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include <repliq/error.hpp>

#include "net/mailbox.hpp"

namespace repliq::detail {

/// A short message about the health of a group. Only waits that are slow or failing send any.
struct Notice {
  enum class Kind : std::uint8_t {
    roll_call,  ///< Asks a rank for a sign of life.
    present,    ///< The answer. `text` is what the sender's caller has yet to do, if anything.
    alarm,      ///< The sender's part of the current step has failed, so do not wait for it.
    fatal,      ///< The group has failed, with `code`, for the reason in `text`.
  };

  Kind kind;
  /// The number of the collective call that it is about.
  std::uint64_t call = 0;
  /// In an answer: how long ago the sender last moved data.
  std::chrono::milliseconds idle{};
  ErrorCode code = ErrorCode::other;
  std::string text{};

  Message write() const;
  static Notice read(MessageReader reader);
};

/// Tells all other ranks of a failure, and waits a moment for the notices to leave.
void report_to_others(Mailbox& notices, const FatalError& failure);

}  // namespace repliq::detail
