#include "device/event.hpp"

namespace repliq::detail {
namespace {

class Never final : public Completion {
  bool done() const override { return false; }
  void wait() const override {}
  bool open_ended() const override { return true; }
};

}  // namespace

const Event& never() noexcept {
  // Not destroyed, as an array in a static variable may be dropped after it.
  static const auto* const event = new Event(std::make_shared<Never>());  // NOLINT(bugprone-*)
  return *event;
}

}  // namespace repliq::detail
