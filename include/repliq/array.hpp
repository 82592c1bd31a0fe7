#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include <repliq/device.hpp>
#include <repliq/dtype.hpp>
#include <repliq/export.hpp>
#include <repliq/shape.hpp>

namespace repliq {

namespace detail {
class Expiry;
class Storage;
struct ArrayAccess;
}  // namespace detail

/// A typed, shaped view of memory on one device. Copies and views share the bytes, and keep them
/// alive even after the store or context has gone, unless they lie in a workspace. Arrays from a
/// store are read-only.
class REPLIQ_API Array {
 public:
  /// No array at all, as opposed to an empty one.
  Array() = default;

  /// A view of the caller's memory, which must outlive it. Row-major unless `strides` are given.
  static Array borrow(void* data, DType dtype, Shape shape, Device device = {},
                      Strides strides = {});
  static Array borrow(const void* data, DType dtype, Shape shape, Device device = {},
                      Strides strides = {});
  /// A one-dimensional view of a vector, std::array or span in host memory.
  template <class Range>
  static Array borrow(Range& values) {
    return borrow(std::data(values), dtype_of<std::remove_pointer_t<decltype(std::data(values))>>(),
                  {static_cast<std::int64_t>(std::size(values))});
  }

  explicit operator bool() const noexcept { return present_; }
  DType dtype() const noexcept { return dtype_; }
  const Shape& shape() const noexcept { return shape_; }
  Strides strides() const;
  Device device() const noexcept { return device_; }
  std::int64_t elements() const { return present_ ? element_count(shape_) : 0; }
  /// The size of the elements, without any gaps between them.
  std::size_t bytes() const noexcept { return bytes_; }
  bool contiguous() const noexcept { return strides_.empty(); }
  bool writable() const noexcept { return writable_; }

  /// False once its workspace's cycle has ended, or it has been collected.
  bool valid() const noexcept;
  /// Throws if it is not, and says why. So does every use of its elements.
  void require_valid() const;

  /// The first element, on device().
  const void* data() const {
    if (expiry_ != nullptr) require_valid();
    return data_;
  }
  /// The same for writing. Throws if the array is read-only.
  void* mutable_data() const;

  /// The elements of a contiguous host array of T. Throws for any other array.
  template <class T>
  std::span<const T> values() const {
    require_host_values(dtype_of<T>());
    return {static_cast<const T*>(data()), bytes_ / sizeof(T)};
  }
  template <class T>
  std::span<T> mutable_values() const {
    require_host_values(dtype_of<T>());
    return {static_cast<T*>(mutable_data()), bytes_ / sizeof(T)};
  }

  // Views. A negative dimension counts from the last. A view of a sub-byte dtype must not split a
  // byte.

  /// Indices begin, begin + step, ... below end.
  Array slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step = 1) const;
  /// One index along `dim`, without that dimension.
  Array select(int dim, std::int64_t index) const;
  Array transpose(int dim_a = -2, int dim_b = -1) const;
  /// Dimension i of the result is dimension order[i] of this array.
  Array permute(const Dims& order) const;
  /// The same elements in another shape. The array must be contiguous.
  Array reshape(Shape shape) const;
  /// The tensor along the `kept` dimensions, in ascending order, at one position of the others.
  /// `index` counts those positions, the last dimension fastest. An empty list keeps them all.
  Array sub_tensor(const Dims& kept, std::int64_t index) const;
  std::int64_t sub_tensor_count(const Dims& kept) const;

 private:
  friend struct detail::ArrayAccess;

  Array(std::shared_ptr<detail::Storage> storage, std::span<std::byte> bytes, DType dtype,
        std::span<const std::int64_t> shape, const Device& device, bool writable)
      : storage_(std::move(storage)),
        data_(bytes.data()),
        bytes_(bytes.size()),
        shape_(shape),
        device_(device),
        dtype_(dtype),
        writable_(writable),
        present_(true) {}

  Array view(std::int64_t first_element, Shape shape, Strides strides) const;
  void set_layout(Shape shape, Strides strides);
  std::size_t axis(std::int64_t dim) const;
  void require_host_values(DType dtype) const;

  std::shared_ptr<detail::Storage> storage_;
  const detail::Expiry* expiry_ = nullptr;  // A part of the storage.
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
  Shape shape_;
  Strides strides_;  // Empty when contiguous.
  Device device_;
  DType dtype_ = DType::u8;
  bool writable_ = false;
  bool present_ = false;
  bool owner_ = false;  // As opposed to a view.
  bool of_working_copy_ = false;
};

/// What an array is, without its bytes.
struct ArrayInfo {
  std::string name;
  DType dtype = DType::u8;
  Shape shape;
  std::size_t bytes = 0;

  friend bool operator==(const ArrayInfo&, const ArrayInfo&) = default;
};

}  // namespace repliq
