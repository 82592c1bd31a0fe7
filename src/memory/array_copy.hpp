#pragma once

#include <cstddef>

#include <repliq/array.hpp>

#include "memory/pools.hpp"
#include "memory/staging.hpp"

// Copies of an array's logical values, whatever its strides, into contiguous memory.
namespace repliq::detail {

/// Throws unless `array` is an array, in host memory or on one of the backend's devices.
void require_local(const Backend& backend, const Array& array);

/// Within the queue's device, or within the host.
void pack_values(Backend& backend, std::byte* target, const Array& source, Queue queue);

/// From the host to the uploader's GPU. The source has been read on return.
void upload_values(Pools& pools, Uploader& uploader, std::byte* target, const Array& source);

}  // namespace repliq::detail
