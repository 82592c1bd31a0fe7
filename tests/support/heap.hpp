#pragma once

#include <cstdint>

namespace repliq::test {

/// How often any thread has called operator new, in a program that links heap.cpp.
std::uint64_t heap_allocations();

}  // namespace repliq::test
