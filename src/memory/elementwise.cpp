#include "memory/elementwise.hpp"

#include <cmath>
#include <cstring>
#include <limits>

#include "core/array_access.hpp"
#include "core/elements.hpp"
#include "core/fail.hpp"
#include "memory/array_copy.hpp"
#include "memory/new_array.hpp"

namespace repliq::detail {
namespace {

/// As many elements of that value as make 8 bytes.
std::uint64_t pattern_for(const Array& target, double value) {
  std::uint64_t pattern = 0;
  bool fits = value == 0;
  with_type(target.dtype(), [&]<class T>(T element) {
    element = number_cast<T>(value);
    if constexpr (std::is_integral_v<T>) {
      fits = static_cast<double>(element) == value &&
             value < std::ldexp(1.0, std::numeric_limits<T>::digits);
    } else {
      fits = true;
    }
    for (std::size_t at = 0; at < sizeof pattern; at += sizeof element) {
      std::memcpy(reinterpret_cast<std::byte*>(&pattern) + at, &element, sizeof element);
    }
  });
  if (!fits) reject("cannot fill {} with {}", describe(target), value);
  return pattern;
}

/// Whether a kernel can index it as it is.
bool is_plain(const Array& array) {
  return array.contiguous() &&
         reinterpret_cast<std::uintptr_t>(array.data()) % (bits(array.dtype()) / 8) == 0;
}

}  // namespace

void fill_array(Pools& pools, const Array& target, double value, Stream stream) {
  require_local(pools.backend(), target);
  auto* data = static_cast<std::byte*>(target.mutable_data());
  const std::uint64_t pattern = pattern_for(target, value);
  if (target.bytes() == 0) return;
  const Queue queue{target.device(), stream};
  Backend& backend = pools.backend_of(queue.device);
  follow_home(backend, target, queue);
  backend.fill(data, byte_layout(target), target.bytes(), pattern, queue);
  note_use(backend, target, queue);
}

void convert_array(Pools& pools, const Array& target, const Array& source, Stream stream) {
  if (target.dtype() == source.dtype()) return copy_array(pools, target, source, stream);
  require_local(pools.backend(), target);
  require_local(pools.backend(), source);
  const auto refuse = [&](const std::string& reason) {
    reject("cannot convert {} into {}: {}", describe(source), describe(target), reason);
  };
  if (target.shape() != source.shape()) refuse("their shapes differ");
  if (!is_numeric(target.dtype()) || !is_numeric(source.dtype())) {
    refuse("only bool, integers, F16, BF16, F32 and F64 convert");
  }
  const Queue queue{target.device(), stream};
  if (source.device() != queue.device && !(source.device().is_host() && queue.device.is_host())) {
    refuse(
        fmt::format("they lie on {} and {}", to_string(source.device()), to_string(queue.device)));
  }
  auto* data = static_cast<std::byte*>(target.mutable_data());
  if (target.bytes() == 0) return;

  if (!is_plain(source) || may_overlap(target, source)) {
    const Array packed = allocate_array(pools, source.dtype(), source.shape(), queue, {});
    copy_array(pools, packed, source, stream);
    return convert_array(pools, target, packed, stream);
  }
  if (!is_plain(target)) {
    const Array packed = allocate_array(pools, target.dtype(), target.shape(), queue, {});
    convert_array(pools, packed, source, stream);
    return copy_array(pools, target, packed, stream);
  }
  Backend& backend = pools.backend_of(queue.device);
  follow_home(backend, target, queue);
  backend.convert({data, target.dtype(), bytes_of(source), source.dtype(), source.elements()},
                  queue);
  note_use(backend, source, queue);
  note_use(backend, target, queue);
}

}  // namespace repliq::detail
