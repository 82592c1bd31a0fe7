#include <type_traits>

#include "dlpack.hpp"
#include "module.hpp"

namespace repliq::python {
namespace {

/// All that a capsule keeps alive.
template <class Managed>
struct Export {
  ExportedArray exported;
  Strides strides = exported.array.strides();
  Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): filled in next.
};

DLTensor describe(const ExportedArray& exported, const Strides& strides) {
  const Array& array = exported.array;
  const Device device = array.device();
  return {.data = array.bytes() > 0 ? const_cast<void*>(exported.data) : nullptr,
          .device = {device.is_host() ? kDLCPU : kDLCUDA, device.is_host() ? 0 : device.ordinal()},
          .ndim = static_cast<std::int32_t>(array.shape().size()),
          .dtype = {dlpack::types[static_cast<std::size_t>(array.dtype())].code,
                    static_cast<std::uint8_t>(bits(array.dtype())), 1},
          .shape = const_cast<std::int64_t*>(array.shape().data()),
          .strides = const_cast<std::int64_t*>(strides.data()),
          .byte_offset = 0};
}

template <class Managed>
nb::object as_capsule(ExportedArray exported) {
  static constexpr const char* name = dlpack::capsule_names<Managed>[0];
  auto owner = std::make_unique<Export<Managed>>(Export<Managed>{std::move(exported)});
  Managed& managed = owner->managed;
  managed.dl_tensor = describe(owner->exported, owner->strides);
  managed.deleter = [](Managed* self) { delete static_cast<Export<Managed>*>(self->manager_ctx); };
  if constexpr (std::is_same_v<Managed, DLManagedTensorVersioned>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = (owner->exported.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0) |
                    (owner->exported.is_copy ? DLPACK_FLAG_BITMASK_IS_COPIED : 0);
  }
  PyObject* capsule = PyCapsule_New(&managed, name, [](PyObject* dying) {
    if (PyCapsule_IsValid(dying, name) == 0) return;  // A consumer has taken it.
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(dying, name));
    unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  managed.manager_ctx = owner.release();
  return nb::steal(capsule);
}

nb::object export_capsule(const ContextHandle& handle, const Array& array,
                          const std::optional<Mark>& written, std::optional<Stream> stream,
                          bool stream_lasts, bool to_host, std::optional<bool> copy,
                          bool versioned) {
  std::optional<ExportedArray> exported = [&] {
    const WithoutGil blocking;
    return export_array(handle.context(), array,
                        {stream, stream_lasts, written.value_or(Mark()), to_host, copy, versioned});
  }();
  if (!exported) throw nb::buffer_error("this replica cannot be mapped, only copied");
  return versioned ? as_capsule<DLManagedTensorVersioned>(std::move(*exported))
                   : as_capsule<DLManagedTensor>(std::move(*exported));
}

}  // namespace

void bind_dlpack_export(nb::module_& module) {
  using namespace nb::literals;
  module.def("export_array", export_capsule, "context"_a, "array"_a, "written"_a.none(),
             "stream"_a.none(), "stream_lasts"_a, "to_host"_a, "copy"_a.none(), "versioned"_a);
  // For an array of repliq's own that is given back to it.
  module.def(
      "order_after_writes",
      [](const ContextHandle& handle, const Array& array, const std::optional<Mark>& written,
         Stream stream) {
        order_after_writes(handle.context(), array, written.value_or(Mark()), stream);
      },
      "context"_a, "array"_a, "written"_a.none(), "stream"_a);
}

}  // namespace repliq::python
