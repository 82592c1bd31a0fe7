#pragma once

#include <cstdlib>
#include <new>

#include <rapidjson/allocators.h>

namespace repliq::detail {

/// Throws where RapidJSON's own allocator returns null, which RapidJSON would write through.
class JsonAllocator : public rapidjson::CrtAllocator {
 public:
  // NOLINTBEGIN(readability-identifier-naming,*-shadowing-base-method): RapidJSON calls them.
  void* Malloc(std::size_t size) { return Realloc(nullptr, 0, size); }
  void* Realloc(void* old, std::size_t old_size, std::size_t size) {
    void* memory = CrtAllocator::Realloc(old, old_size, size);
    if (memory == nullptr && size > 0) throw std::bad_alloc();
    return memory;
  }
  // NOLINTEND(readability-identifier-naming,*-shadowing-base-method)
};

}  // namespace repliq::detail
