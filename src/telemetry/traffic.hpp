#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string_view>
#include <utility>

#include <repliq/counters.hpp>

#include "telemetry/trace.hpp"

namespace repliq::detail {

/// What one transport has carried on this rank. Thread-safe.
class Meter {
 public:
  /// The transport is busy while any of these lives.
  class Use {
   public:
    explicit Use(Meter& meter)
        : meter_(meter), traced_(meter.trace_, Trace::Kind::transport, meter.name_) {
      meter_.change_users(1);
    }
    ~Use() { meter_.change_users(-1); }

   private:
    Meter& meter_;
    TraceScope traced_;
  };

  Meter(Trace& trace, std::string_view name) : trace_(trace), name_(name) {}

  std::string_view name() const noexcept { return name_; }

  void count(const TransportCounters& more) {
    const std::lock_guard lock(mutex_);
    counters_.transfers += more.transfers;
    counters_.bytes_sent += more.bytes_sent;
    counters_.bytes_received += more.bytes_received;
  }
  TransportCounters read() const {
    const std::lock_guard lock(mutex_);
    return counters_;
  }

 private:
  void change_users(int change) {
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    const std::chrono::duration<double> elapsed = now - std::exchange(last_change_, now);
    if (std::exchange(users_, users_ + change) > 0) counters_.seconds += elapsed.count();
  }

  Trace& trace_;
  std::string_view name_;
  mutable std::mutex mutex_;
  TransportCounters counters_;
  int users_ = 0;
  Clock::time_point last_change_;
};

/// What every transport has carried on this rank.
struct Traffic {
  explicit Traffic(Trace& trace)
      : mpi(trace, "MPI"),
        tcp(trace, "TCP"),
        nccl(trace, "NCCL"),
        shared_memory(trace, "shared memory"),
        exported_memory(trace, "exported GPU memory") {}

  Meter mpi;
  Meter tcp;
  Meter nccl;
  Meter shared_memory;
  Meter exported_memory;
  std::atomic<std::uint64_t> bytes_saved_by_deltas = 0;
  std::atomic<std::uint64_t> deltas_rejected = 0;
  std::atomic<std::uint64_t> bytes_saved_by_compression = 0;
  std::atomic<std::uint64_t> bytes_encoded = 0;
  std::atomic<double> seconds_encoding = 0;
  std::atomic<double> seconds_decoding = 0;
  /// What other ranks have committed to lazy stores, less what this one has fetched.
  std::atomic<std::int64_t> unfetched_bytes = 0;

  Counters read() const {
    return {.mpi = mpi.read(),
            .nccl = nccl.read(),
            .shared_memory = shared_memory.read(),
            .exported_memory = exported_memory.read(),
            .bytes_saved_by_deltas = bytes_saved_by_deltas,
            .bytes_saved_by_laziness =
                static_cast<std::uint64_t>(std::max<std::int64_t>(unfetched_bytes, 0)),
            .deltas_rejected = deltas_rejected,
            .tcp = tcp.read(),
            .bytes_saved_by_compression = bytes_saved_by_compression,
            .bytes_encoded = bytes_encoded,
            .seconds_encoding = seconds_encoding,
            .seconds_decoding = seconds_decoding};
  }
};

}  // namespace repliq::detail
