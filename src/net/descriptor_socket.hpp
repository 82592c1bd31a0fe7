#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/unique_handle.hpp"

namespace repliq::detail {

/// A Unix socket on which processes of the same user can each leave one file descriptor. Its
/// address is abstract, so it leaves no file behind. Nothing here blocks.
class DescriptorSocket {
 public:
  struct Received {
    int sender;
    Descriptor file;
  };

  /// Throws if it cannot listen.
  DescriptorSocket();
  const std::string& address() const noexcept { return address_; }

  /// Throws if the socket at `address` is out of reach, or another user's.
  static void send(std::string_view address, int sender, int file);
  /// The next descriptor that was left, ignoring other users.
  std::optional<Received> receive();

 private:
  Descriptor socket_;
  std::string address_;
};

}  // namespace repliq::detail
