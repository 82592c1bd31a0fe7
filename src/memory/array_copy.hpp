#pragma once

#include <cstddef>
#include <utility>

#include <repliq/array.hpp>

#include "memory/pools.hpp"
#include "memory/staging.hpp"

// Copies of an array's logical values, whatever its strides.
namespace repliq::detail {

/// Throws unless `array` is a valid array, in host memory or on one of the backend's devices.
void require_local(const Backend& backend, const Array& array);
/// The same for the new value of the array with that name.
void require_value(const Backend& backend, std::string_view name, const Array& value);

/// Whether they are the very same elements of the same memory.
bool are_tied(const Array& a, const Array& b);
/// The lowest byte of an array, and the one after its highest.
std::pair<const std::byte*, const std::byte*> bounds_of(const Array& array);
/// Whether the bytes that two arrays span have any in common.
bool may_overlap(const Array& a, const Array& b);

/// Into contiguous memory, within the queue's device or within the host.
void pack_values(Backend& backend, std::byte* target, const Array& source, Queue queue);

/// From the host to the uploader's GPU. The source has been read on return.
void upload_values(Pools& pools, Uploader& uploader, std::byte* target, const Array& source);

/// As MemoryManager::copy.
void copy_array(Pools& pools, const Array& target, const Array& source, Stream stream);

}  // namespace repliq::detail
