#include <fmt/core.h>

#include <repliq/device.hpp>

namespace repliq {

std::string to_string(Device device) {
  if (device.is_host()) return fmt::format("device {} (host)", device.index());
  return fmt::format("device {} (cuda:{})", device.index(), device.ordinal());
}

}  // namespace repliq
