#include "device/host/shared_mapping.hpp"

#include <sys/mman.h>

namespace repliq::detail {

std::unique_ptr<ForkHook> map_shared(std::span<std::byte> at, int file, std::size_t offset,
                                     int access) {
  const auto map = [=](int sharing) {
    if (mmap(at.data(), at.size(), access, sharing | MAP_FIXED | MAP_NORESERVE, file,
             static_cast<off_t>(offset)) == MAP_FAILED) {
      return false;
    }
    // A core dump would read, and so allocate, every page of a sparse file.
    madvise(at.data(), at.size(), MADV_DONTDUMP);
    return true;
  };
  if (!map(MAP_SHARED)) return nullptr;
  return std::make_unique<ForkHook>(ForkHook::Steps{.in_child = [=] {
    // Under strict overcommit there may be no room for so large a private mapping.
    if (!map(MAP_PRIVATE)) mprotect(at.data(), at.size(), PROT_READ);
  }});
}

}  // namespace repliq::detail
