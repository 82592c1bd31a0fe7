#pragma once

#include <memory>

namespace repliq::detail {

/// Keeps an object until the process ends, because something that cannot be cancelled may still
/// use it.
void abandon(std::shared_ptr<const void> object) noexcept;

}  // namespace repliq::detail
