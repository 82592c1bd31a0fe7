#pragma once

#include <chrono>
#include <string>

#include <repliq/options.hpp>

namespace repliq::detail {

inline constexpr int most_ranks = 1 << 20;

/// The settings that decide which ranks there are to agree on all the others.
struct Launch {
  bool alone = false;
  /// Whether there is an all-gather or a rendezvous address. The rest is set only then.
  bool uses_tcp = false;

  std::string rendezvous{};
  int rank = 0;
  int ranks = 1;
  /// May be empty with an all-gather.
  std::string token{};
  std::string interface {};
  /// A host that every rank reaches, as PyTorch's launchers name it.
  std::string master_address{};
  std::chrono::milliseconds start_timeout{};
  std::chrono::milliseconds stall_warning{};
  LogLevel log_level = LogLevel::warn;

  bool survives = false;
  bool is_replacement = false;
  std::chrono::milliseconds heartbeat_timeout = std::chrono::seconds(4);
  std::chrono::milliseconds timeout{};
};

/// The token of the option or the variables. Without one it throws `need`, and how to make one.
std::string require_token(const std::optional<std::string>& option, std::string_view need);

/// Throws, naming the option or variable, if one is missing or wrong. No message has the token.
Launch resolve_launch(const Options& options);

}  // namespace repliq::detail
