#pragma once

#include <functional>
#include <memory>

namespace repliq::detail {

/// Keeps an object until the process ends, because something that cannot be cancelled may still
/// use it.
void abandon(std::shared_ptr<const void> object) noexcept;

/// Keeps an object until `is_unused` says so, which a new thread asks at least once a second. That
/// thread then drops it, unless the process has begun to exit.
void release_when(std::shared_ptr<const void> object, std::function<bool()> is_unused) noexcept;

}  // namespace repliq::detail
