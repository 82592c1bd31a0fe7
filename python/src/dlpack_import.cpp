#include <fmt/core.h>

#include "dlpack.hpp"
#include "module.hpp"

namespace repliq::python {
namespace {

DType dtype_of_tensor(const DLTensor& tensor, std::uint64_t flags) {
  const auto [code, width, lanes] = tensor.dtype;
  for (const dlpack::Type& type : dlpack::types) {
    const bool packed = width >= 8 || (flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) == 0;
    if (type.code == code && bits(type.dtype) == width && lanes == 1 && packed) return type.dtype;
  }
  reject(fmt::format(
      "its dtype (DLPack's code {}, with {} bits and {} lanes) is not one of safetensors'", code,
      width, lanes));
}

Array view_of(const DLTensor& tensor, std::uint64_t flags, Device device,
              std::shared_ptr<const void> owner) {
  const auto dims = [&](const std::int64_t* values) {
    return Dims(std::span(values, values != nullptr ? tensor.ndim : 0));
  };
  void* data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const DType dtype = dtype_of_tensor(tensor, flags);
  Array array = (flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0
                    ? Array::borrow(static_cast<const void*>(data), dtype, dims(tensor.shape),
                                    device, dims(tensor.strides))
                    : Array::borrow(data, dtype, dims(tensor.shape), device, dims(tensor.strides));
  return adopt(std::move(array), std::move(owner));
}

/// Null if the capsule has something else.
template <class Managed>
std::shared_ptr<Managed> take(nb::handle capsule) {
  const auto [name, used_name] = dlpack::capsule_names<Managed>;
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), name));
  PyCapsule_SetName(capsule.ptr(), used_name);
  return {managed, [](Managed* taken) {
            if (taken->deleter != nullptr) enter_python([&] { taken->deleter(taken); });
          }};
}

/// `device` is the context's that the tensor lies on, or null for host memory.
Array import_array(nb::handle capsule, std::optional<Device> device) {
  if (const auto legacy = take<DLManagedTensor>(capsule))
    return view_of(legacy->dl_tensor, 0, device.value_or(Device{}), legacy);
  const auto managed = take<DLManagedTensorVersioned>(capsule);
  if (!managed) reject("its __dlpack__ gave no unused DLPack capsule");
  if (managed->version.major != DLPACK_MAJOR_VERSION)
    reject(fmt::format("it speaks DLPack {}, and repliq {}", managed->version.major,
                       DLPACK_MAJOR_VERSION));
  return view_of(managed->dl_tensor, managed->flags, device.value_or(Device{}), managed);
}

}  // namespace

void bind_dlpack_import(nb::module_& module) {
  module.def("import_array", import_array, nb::arg(), nb::arg().none(), Brief());
}

}  // namespace repliq::python
