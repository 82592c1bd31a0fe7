#pragma once

#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include "core/forks.hpp"

namespace repliq::detail {

/// Keeps a socket from this process's children. One that held it, such as a data loader's worker,
/// would keep its peer from noticing that this process has died.
class Uninherited {
 public:
  explicit Uninherited(int socket) : socket_(socket) { fcntl(socket, F_SETFD, FD_CLOEXEC); }

 private:
  int socket_;
  ForkHook hook_{{.in_child = [this] {
    if (socket_ >= 0) ::close(std::exchange(socket_, -1));
  }}};
};

}  // namespace repliq::detail
