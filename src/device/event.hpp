#pragma once

#include <memory>

namespace repliq::detail {

/// Something that will have happened at some point, and then stays so. Any thread may ask.
class Completion {
 public:
  virtual ~Completion() = default;
  virtual bool done() const = 0;
  /// Blocks until done, unless that depends on another rank.
  virtual void wait() const = 0;
  /// Whether it is no queued work, so that neither a stream nor a thread can wait it out.
  virtual bool open_ended() const { return false; }
  /// Unless it is open-ended: the event from Backend::record that it comes down to, or null.
  virtual const Completion* recorded() const { return this; }
};

/// Null stands for something that has already happened, as all work on the host has.
using Event = std::shared_ptr<const Completion>;

inline bool done(const Event& event) { return !event || event->done(); }
inline bool is_open_ended(const Event& event) { return event && event->open_ended(); }
inline void wait(const Event& event) {
  if (event) event->wait();
}

/// Stands in for an event that could not be recorded, so that its memory is never reused.
const Event& never() noexcept;

}  // namespace repliq::detail
