#pragma once

#include <optional>

#include "net/membership/view.hpp"

namespace repliq::detail {

/// The one kind of message between the processes of a job that outlives lost ranks.
struct Heartbeat {
  /// The sender's clock.
  std::int64_t stamp = 0;
  /// The receiver's newest stamp, or 0 if the sender has stopped.
  std::int64_t echo = 0;
  /// Whether the sender is waiting for the echo of this one.
  bool is_urgent = false;
  /// Only if it has changed.
  std::optional<Standpoint> standpoint{};
  /// An applicant's question to a member, or that member's answer. Each is sent once.
  std::optional<Message> note{};
};

Message write_heartbeat(const Heartbeat& heartbeat);
/// Throws if it is damaged.
Heartbeat read_heartbeat(const Message& message, const Member& sender);

}  // namespace repliq::detail
