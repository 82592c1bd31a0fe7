#pragma once

#include "support/job.hpp"

namespace repliq::test {

/// Flips a bit of a replica behind the store's back.
inline void corrupt(Context& context, const Array& replica, std::size_t at) {
  auto* address = static_cast<std::byte*>(const_cast<void*>(replica.data())) + at;
  const Array target = Array::borrow(address, DType::u8, {1}, replica.device());
  Bytes byte = read_back(context, target);
  byte[0] ^= 1;
  context.memory().copy(target, Array::borrow(byte));
}

}  // namespace repliq::test
