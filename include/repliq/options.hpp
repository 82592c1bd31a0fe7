#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include <repliq/export.hpp>

namespace repliq {

/// The settings of a Context. One that is left unset comes from the variable named beside it, or
/// else has the default shown there.
struct Options {
  /// `auto`, `host[:N]` or `cuda[:LIST]`. REPLIQ_DEVICES, auto.
  std::optional<std::string> devices{};
  /// How long a wait on other ranks may last without progress. REPLIQ_TIMEOUT, 600s.
  std::optional<std::chrono::milliseconds> timeout{};
  /// The most memory that each allocator may hold. REPLIQ_MEMORY_LIMIT, none.
  std::optional<std::size_t> memory_limit{};
  /// Whether GPUs talk through NCCL where it can serve. REPLIQ_NCCL, on.
  std::optional<bool> nccl{};
  /// Whether the host ranks of a node share one copy of each array. REPLIQ_SHARED_MEMORY, on.
  std::optional<bool> shared_memory{};
  /// The largest MPI message. REPLIQ_CHUNK_BYTES, 1MiB.
  std::optional<std::size_t> chunk_bytes{};
  /// The largest NCCL call. REPLIQ_BUCKET_BYTES, 128MiB.
  std::optional<std::size_t> bucket_bytes{};
  /// Threads that read and copy for the root. REPLIQ_THREADS, this rank's cores up to 16.
  std::optional<int> threads{};
  /// `debug`, `info`, `warn`, `error` or `off`. Logs go to stderr. REPLIQ_LOG, warn.
  std::optional<std::string> log_level{};
};

/// Reads a size such as "4096", "512MiB" or "1.5GB". Throws if it is not one.
REPLIQ_API std::size_t parse_size(std::string_view text);
/// Writes a size for people, such as "474.7 MiB".
REPLIQ_API std::string format_size(std::size_t bytes);

}  // namespace repliq
