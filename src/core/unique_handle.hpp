#pragma once

#include <utility>

#include <unistd.h>

namespace repliq::detail {

/// The sole owner of a C handle, which `release` frees.
template <class Handle, auto release, Handle none = Handle{}>
class UniqueHandle {
 public:
  UniqueHandle() = default;
  explicit UniqueHandle(Handle handle) : handle_(handle) {}
  UniqueHandle(UniqueHandle&& other) noexcept : handle_(std::exchange(other.handle_, none)) {}
  UniqueHandle& operator=(UniqueHandle&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~UniqueHandle() {
    if (handle_ != none) static_cast<void>(release(handle_));
  }

  Handle get() const noexcept { return handle_; }
  /// For a function that returns a new handle through a pointer.
  Handle* out() noexcept { return &handle_; }
  /// Leaves the handle open for good.
  void leak() noexcept { handle_ = none; }
  explicit operator bool() const noexcept { return handle_ != none; }

 private:
  Handle handle_ = none;
};

using Descriptor = UniqueHandle<int, ::close, -1>;

}  // namespace repliq::detail
