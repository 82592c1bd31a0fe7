#pragma once

#include <cstdint>
#include <string>

#include <repliq/export.hpp>

namespace repliq {

/// The payload of one transport on one rank. Control messages are not counted.
struct TransportCounters {
  /// Messages sent, NCCL calls (each once for all of the rank's GPUs), or blocks read.
  std::uint64_t transfers = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  /// For how long it had at least one transfer under way, waits for other ranks included.
  double seconds = 0;
};

/// What this rank has moved since its context was made.
struct Counters {
  TransportCounters mpi{};
  /// An all-reduce counts as sent and as received.
  TransportCounters nccl{};
  /// Read in place from another rank's host memory. Its owner counts nothing.
  TransportCounters shared_memory{};
  /// The same for copies out of another rank's GPU memory.
  TransportCounters exported_memory{};
  /// Bytes that this rank was not sent, because a delta stood for them.
  std::uint64_t bytes_saved_by_deltas = 0;
  /// Bytes that other ranks have committed to lazy stores, and that this one has not fetched.
  std::uint64_t bytes_saved_by_laziness = 0;
  /// Coded chunks whose result had the wrong digest, so that they were sent again raw.
  std::uint64_t deltas_rejected = 0;

  /// In place of `mpi`, in a job that talks over TCP.
  TransportCounters tcp{};

  /// Bytes that this rank was not sent, because arrays without a base came compressed.
  std::uint64_t bytes_saved_by_compression = 0;
  /// The bytes of values that this rank has coded for others, once however many got them.
  std::uint64_t bytes_encoded = 0;
  /// The time that this rank's threads have spent on either, added up over the threads.
  double seconds_encoding = 0;
  double seconds_decoding = 0;
};

/// One line, with the same names.
REPLIQ_API std::string to_json(const Counters& counters);

}  // namespace repliq
