#pragma once

#include <repliq/array.hpp>

#include "memory/pools.hpp"

// As MemoryManager::fill and convert.
namespace repliq::detail {

void fill_array(Pools& pools, const Array& target, double value, Stream stream);
void convert_array(Pools& pools, const Array& target, const Array& source, Stream stream);

}  // namespace repliq::detail
