#pragma once

#include <memory>

#include <repliq/memory.hpp>

#include "memory/pools.hpp"
#include "memory/storage.hpp"

namespace repliq::detail {

/// Memory that has just been allocated for one array.
struct Allocation {
  std::shared_ptr<Storage> storage;
  /// A part of the storage.
  const Expiry& expiry;
  Bytes bytes;
  /// Where the memory lies, and the stream for which it is ready.
  Queue queue;
};

/// A writable array over it, in the order and with the values that `options` ask for.
Array make_array(Pools& pools, Allocation allocation, DType dtype, const Shape& shape,
                 const ArrayOptions& options);

/// As MemoryManager::allocate.
Array allocate_array(Pools& pools, DType dtype, const Shape& shape, Queue queue,
                     const ArrayOptions& options);

/// Column-major if the array is that without gaps, and is not row-major too.
Order order_of(const Array& array);

}  // namespace repliq::detail
