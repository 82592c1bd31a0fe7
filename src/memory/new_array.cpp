#include "memory/new_array.hpp"

#include <utility>
#include <vector>

#include "core/array_access.hpp"

namespace repliq::detail {
namespace {

std::vector<std::int64_t> reversed(const Dims& dims) {
  return {std::reverse_iterator(dims.end()), std::reverse_iterator(dims.begin())};
}

Array with_dimensions_reversed(const Array& array) {
  std::vector<std::int64_t> order(array.shape().size());
  for (std::int64_t dim = 0; dim < std::ssize(order); ++dim) order[dim] = -1 - dim;
  return array.permute(order);
}

}  // namespace

Array make_array(Pools& pools, Allocation allocation, DType dtype, const Shape& shape,
                 const ArrayOptions& options) {
  const auto [data, bytes] = std::pair(allocation.bytes.data(), allocation.bytes.size());
  const Queue queue = allocation.queue;
  Array array = ArrayAccess::make(std::move(allocation.storage), {data, bytes}, dtype, shape,
                                  queue.device, true);
  if (options.order == Order::column_major) {
    array = with_dimensions_reversed(array.reshape(reversed(shape)));
  }
  ArrayAccess::make_owner(array, allocation.expiry);
  if (options.zeroed && bytes > 0) {
    pools.backend_of(queue.device).fill(data, {bytes, {}}, bytes, 0, queue);
  }
  return array;
}

Array allocate_array(Pools& pools, DType dtype, const Shape& shape, Queue queue,
                     const ArrayOptions& options) {
  const std::size_t bytes = byte_size(dtype, shape);
  Block block = pools.on(queue.device, options.kind).allocate(bytes, queue.stream);
  const Bytes memory(block.data(), bytes);
  const auto storage =
      options.kind == MemoryKind::host
          ? std::make_shared<BlockStorage>(std::move(block))
          : std::make_shared<BlockStorage>(std::move(block), pools.shared_backend(), queue,
                                           options.kind == MemoryKind::pinned);
  const bool on_device = options.kind == MemoryKind::device || queue.device.is_host();
  return make_array(pools, {storage, *storage, memory, on_device ? queue : Queue{}}, dtype, shape,
                    options);
}

Order order_of(const Array& array) {
  const bool by_columns = bits(array.dtype()) >= 8 && !array.contiguous() &&
                          with_dimensions_reversed(array).contiguous();
  return by_columns ? Order::column_major : Order::row_major;
}

}  // namespace repliq::detail
