#include "dlpack.hpp"
#include "module.hpp"

namespace repliq::python {
namespace {

std::vector<std::int64_t> as_list(const Dims& dims) { return {dims.begin(), dims.end()}; }

}  // namespace

void bind_arrays(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (const dlpack::Type& type : dlpack::types) dtypes.value(type.name, type.dtype);

  nb::class_<Device>(module, "Device", "One of a rank's logical devices.")
      .def_prop_ro("kind", [](Device device) { return device.is_host() ? "host" : "cuda"; })
      .def_prop_ro("index", &Device::index, "The position in Context.devices.")
      .def_prop_ro("ordinal", &Device::ordinal, "The number that CUDA knows the GPU by.")
      .def(
          "__eq__", [](Device a, Device b) { return a == b; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", &Device::index)
      .def("__repr__", [](Device device) { return "<" + to_string(device) + ">"; });

  nb::class_<Stream>(module, "Stream").def("__init__", [](Stream* self, std::uintptr_t handle) {
    new (self) Stream(reinterpret_cast<CUstream_st*>(handle));  // NOLINT(*-no-int-to-ptr)
  });
  nb::class_<Mark>(module, "Mark").def("wait", &Mark::wait, Blocking());

  nb::class_<Array>(module, "Array")
      .def_prop_ro("dtype", &Array::dtype)
      .def_prop_ro("shape", [](const Array& array) { return as_list(array.shape()); })
      .def_prop_ro("device", &Array::device)
      .def_prop_ro("bytes", &Array::bytes)
      .def_prop_ro("writable", &Array::writable);

  nb::class_<ArrayInfo>(module, "ArrayInfo")
      .def("__init__",
           [](ArrayInfo* self, std::string name, DType dtype,
              const std::vector<std::int64_t>& shape) {
             new (self) ArrayInfo{std::move(name), dtype, shape};
           })
      .def_ro("name", &ArrayInfo::name)
      .def_ro("dtype", &ArrayInfo::dtype)
      .def_prop_ro("shape", [](const ArrayInfo& info) { return as_list(info.shape); })
      .def_ro("bytes", &ArrayInfo::bytes);

  nb::class_<NamedArray>(module, "NamedArray")
      .def(nb::init<std::string, Array>())
      .def_ro("name", &NamedArray::name)
      .def_prop_ro("value", [](const NamedArray& named) { return named.value; });

  using List = const std::vector<std::int64_t>&;
  nb::class_<Box>(module, "Box").def("__init__", [](Box* self, List start, List shape) {
    new (self) Box{start, shape};
  });
  nb::class_<NamedBox>(module, "NamedBox").def(nb::init<std::string, Box>());
  nb::class_<Shard>(module, "Shard")
      .def("__init__",
           [](Shard* self, std::string name, Array value, List whole, List start) {
             new (self) Shard{std::move(name), std::move(value), whole, start};
           })
      .def_prop_ro("device", [](const Shard& shard) { return shard.value.device(); });
}

}  // namespace repliq::python
