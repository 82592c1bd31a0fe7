#pragma once

#include <cstdint>
#include <string>

#include <repliq/export.hpp>

struct CUstream_st;

namespace repliq {

enum class DeviceKind : std::uint8_t { host, cuda };

/// One of a rank's logical devices, as listed by Context::devices. `Device{}` is host memory.
class Device {
 public:
  constexpr Device() = default;
  /// Calls refuse any that is not equal to one of Context::devices.
  constexpr Device(DeviceKind kind, int index, int ordinal)
      : kind_(kind), index_(index), ordinal_(ordinal) {}

  constexpr DeviceKind kind() const noexcept { return kind_; }
  constexpr bool is_host() const noexcept { return kind_ == DeviceKind::host; }
  /// The position in Context::devices.
  constexpr int index() const noexcept { return index_; }
  /// The number that CUDA knows the GPU by. Two logical devices may share one.
  constexpr int ordinal() const noexcept { return ordinal_; }

  friend constexpr bool operator==(Device, Device) = default;

 private:
  DeviceKind kind_ = DeviceKind::host;
  int index_ = 0;
  int ordinal_ = 0;
};

/// Such as "device 1 (cuda:3)" or "device 0 (host)".
REPLIQ_API std::string to_string(Device device);

/// A view of the caller's cudaStream_t. `Stream{}` is CUDA's default stream; hosts ignore streams.
class Stream {
 public:
  constexpr Stream() = default;
  constexpr Stream(CUstream_st* handle) : handle_(handle) {}
  constexpr CUstream_st* handle() const noexcept { return handle_; }

  friend constexpr bool operator==(Stream, Stream) = default;

 private:
  CUstream_st* handle_ = nullptr;
};

}  // namespace repliq
