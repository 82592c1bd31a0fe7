#include "codec/link_choice.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/units.hpp"

namespace repliq::detail {
namespace {

/// Long enough to outlast a switch's burst, and most of a socket's buffer.
constexpr std::size_t timed_stretch = 8 * mib;
/// The time of a shorter payload is mostly latency, and that of a shorter chunk mostly overhead.
constexpr std::size_t long_payload = 32 * kib;
/// Trying the other kind may cost one part in this many.
constexpr double patience = 100;
/// Coding must be this much faster than the link, as it takes cores from the link's own software.
constexpr double margin = 2;

void remember(std::deque<double>& last_few, double figure) {
  last_few.push_back(figure);
  if (last_few.size() > 5) last_few.pop_front();
}

}  // namespace

LinkChoice::LinkChoice(Deltas setting, bool across_nodes, std::size_t threads)
    : setting_(may_code(setting, across_nodes) ? setting : Deltas::off),
      // Both ends pass over two copies of the values, at about 10 GB/s on each core.
      least_cost_(0.2e-9 / static_cast<double>(threads)) {}

/// The best, since whatever disturbs a transfer slows it. The first is often cold.
double LinkChoice::rate() const { return rates_.size() < 2 ? 0 : std::ranges::max(rates_); }

double LinkChoice::load(const Kind& kind) const {
  if (kind.costs.empty()) return margin * least_cost_ * rate();
  // The median, which one thread that was put to sleep does not move. A cheaper last chunk gets
  // another after it at once.
  std::vector<double> costs(kind.costs.begin(), kind.costs.end());
  std::ranges::sort(costs);
  return margin * std::min(costs[(costs.size() - 1) / 2], kind.costs.back()) * rate();
}

bool LinkChoice::codes(bool has_base) const {
  if (setting_ != Deltas::automatic) return setting_ == Deltas::always;
  if (probe_bytes_ > 0) return false;
  // Until the link is known, steps are worth the risk and planes are not.
  if (rate() == 0) return has_base;
  const Kind& kind = kinds_[has_base ? 1 : 0];
  return load(kind) < 1 || kind.raw_bytes >= patience * 4 * mib * load(kind);
}

std::size_t LinkChoice::window(bool has_base) const {
  if (rate() == 0) return widest_window / 2;
  // One is being asked for, one is on the link and one waits for it. The rest are with the coders.
  const Kind& kind = kinds_[has_base ? 1 : 0];
  const double with_coders = 1 + widest_window * load(kind) / (margin * std::max(kind.share, 1e-3));
  return static_cast<std::size_t>(std::min<double>(3 + with_coders, widest_window));
}

bool LinkChoice::wants_bases() const {
  return setting_ != Deltas::off && margin * least_cost_ * rate() < 1;
}

void LinkChoice::note_choice(bool has_base, bool coded, std::size_t bytes) {
  Kind& kind = kinds_[has_base ? 1 : 0];
  kind.raw_bytes = coded ? 0 : kind.raw_bytes + static_cast<double>(bytes);
  if (!coded) {
    probe_bytes_ -= std::min(probe_bytes_, bytes);
    return;
  }
  // A link that is not known yet is timed soon. Later, the closer the choice, the less a probe
  // costs and the more it matters.
  const bool is_known = rate() > 0;
  untimed_bytes_ += (is_known ? kind.share : 1) * static_cast<double>(bytes);
  if (untimed_bytes_ < (is_known ? patience * std::max(1 - load(kind), 0.05) : 16) * timed_stretch)
    return;
  probe_bytes_ = timed_stretch;
  untimed_bytes_ = 0;
}

void LinkChoice::note_coding(bool has_base, std::size_t bytes, std::size_t coded_bytes,
                             double seconds) {
  if (bytes < long_payload) return;
  Kind& kind = kinds_[has_base ? 1 : 0];
  remember(kind.costs, seconds / static_cast<double>(bytes));
  kind.share += (static_cast<double>(coded_bytes) / static_cast<double>(bytes) - kind.share) / 4;
}

bool LinkChoice::note_departure(bool raw, std::size_t bytes, Clock::time_point now) {
  if (setting_ != Deltas::automatic || !raw || bytes < long_payload) return false;
  if (payloads_under_way_++ == 0) last_change_ = now;
  return true;
}

void LinkChoice::note_arrival(std::size_t bytes, Clock::time_point now) {
  --payloads_under_way_;
  carried_bytes_ += bytes;
  busy_ += now - std::exchange(last_change_, now);
  // Payloads that share a link may all arrive at once, so a stretch must see one of its own
  // through.
  if (inherited_payloads_-- > 0 || carried_bytes_ < timed_stretch || busy_ == Clock::duration())
    return;
  inherited_payloads_ = payloads_under_way_;
  remember(rates_, static_cast<double>(std::exchange(carried_bytes_, 0)) /
                       in_seconds(std::exchange(busy_, {})));
  untimed_bytes_ = 0;
}

}  // namespace repliq::detail
