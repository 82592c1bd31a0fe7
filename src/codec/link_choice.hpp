#pragma once

#include <array>
#include <cstddef>
#include <deque>

#include <repliq/options.hpp>

#include "core/backoff.hpp"

namespace repliq::detail {

/// Whether the setting lets a link carry coded chunks at all.
inline bool may_code(Deltas setting, bool across_nodes) {
  return setting == Deltas::always || (setting == Deltas::automatic && across_nodes);
}

/// Chooses between raw and coded chunks for one link, from the link's rate and the time that coding
/// takes. Now and then it asks for the other kind, so that both figures stay fresh. It does no I/O
/// and reads no clock.
class LinkChoice {
 public:
  LinkChoice(Deltas setting, bool across_nodes, std::size_t threads);

  /// Whether the next chunk should be coded.
  bool codes(bool has_base) const;
  /// How many coded chunks must be under way to keep the link busy.
  std::size_t window(bool has_base) const;
  /// Whether the cheapest steps could beat the link, so that bases are worth their memory.
  bool wants_bases() const;
  /// In bytes per second, or 0 until it is known.
  double rate() const;

  /// A chunk has been given that way.
  void note_choice(bool has_base, bool coded, std::size_t bytes);
  /// Both ends together took `seconds` for a chunk, as CodingJob counts them.
  void note_coding(bool has_base, std::size_t bytes, std::size_t coded_bytes, double seconds);
  /// A payload has set out. Says whether it times the link, which only a long raw one does: a coded
  /// one may have to wait for its decoder.
  bool note_departure(bool raw, std::size_t bytes, Clock::time_point now);
  /// One that does has arrived.
  void note_arrival(std::size_t bytes, Clock::time_point now);

  static constexpr std::size_t widest_window = 16;

 private:
  /// What is known of the chunks that have a base, or of those that have none.
  struct Kind {
    /// For the last few, in seconds per byte.
    std::deque<double> costs{};
    /// The share of their bytes that they keep.
    double share = 0.5;
    /// The bytes that have gone raw since the last coded chunk.
    double raw_bytes = 0;
  };

  /// The time to code a byte over the time to send it raw. Coding pays while it is below 1.
  double load(const Kind& kind) const;

  Deltas setting_;
  double least_cost_;
  std::array<Kind, 2> kinds_;
  /// The last few.
  std::deque<double> rates_;
  /// What coded chunks have put on the link since it was last timed.
  double untimed_bytes_ = 0;
  /// The bytes that are still to go raw, to time it again.
  std::size_t probe_bytes_ = 0;

  // The stretch of payload that is being timed.
  int payloads_under_way_ = 0;
  /// Those that were under way at its start, less the arrivals since.
  int inherited_payloads_ = 0;
  Clock::time_point last_change_;
  Clock::duration busy_{};
  std::size_t carried_bytes_ = 0;
};

}  // namespace repliq::detail
