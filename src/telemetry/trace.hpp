#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "core/backoff.hpp"
#include "device/profiler.hpp"

namespace repliq::detail {

/// What one rank did, and when. Any thread may add to it.
class Trace {
 public:
  enum class Kind : std::uint8_t {
    collective,
    local,
    wait,
    /// Unlike the others, these need not nest within their thread.
    transport,
  };

  /// Before any other thread can add. Times count from `origin`.
  void start(Clock::time_point origin) { origin_ = origin; }
  bool on() const noexcept { return origin_.has_value(); }
  void add(Kind kind, std::string_view name, Clock::time_point start) noexcept;

  /// Objects of Chrome's trace event format, with commas between them.
  std::string json_events(int rank, std::string_view host) const;

 private:
  struct Entry {
    std::string name;
    Clock::time_point start;
    Clock::time_point end;
    int thread;
    Kind kind;
  };

  std::optional<Clock::time_point> origin_;
  mutable std::mutex mutex_;
  std::deque<Entry> entries_;
};

/// A stretch of time in the trace, and in a GPU profiler's. Its name must outlive it.
class TraceScope {
 public:
  TraceScope(Trace& trace, Trace::Kind kind, std::string_view name) noexcept
      : trace_(trace), kind_(kind), name_(name), range_(begin_profiler_range(name)) {
    if (trace.on()) start_ = Clock::now();
  }
  ~TraceScope() {
    if (start_) trace_.add(kind_, name_, *start_);
    end_profiler_range(range_);
  }
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;

 private:
  Trace& trace_;
  Trace::Kind kind_;
  std::string_view name_;
  std::uint64_t range_;
  std::optional<Clock::time_point> start_;
};

}  // namespace repliq::detail
