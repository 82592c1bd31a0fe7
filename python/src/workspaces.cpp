#include "module.hpp"

namespace repliq::python {

void bind_workspaces(nb::module_& module) {
  using Spill = WorkspaceConfig::Spill;
  nb::enum_<Spill>(module, "Spill")
      .value("external", Spill::external)
      .value("reallocate", Spill::reallocate)
      .value("fail", Spill::fail);
  nb::class_<WorkspaceStats>(module, "WorkspaceStats", "What a workspace holds, and has needed.")
      .def_ro("capacity_bytes", &WorkspaceStats::capacity_bytes)
      .def_ro("used_bytes", &WorkspaceStats::used_bytes)
      .def_ro("spilled_bytes", &WorkspaceStats::spilled_bytes)
      .def_ro("last_cycle_bytes", &WorkspaceStats::last_cycle_bytes)
      .def_ro("peak_cycle_bytes", &WorkspaceStats::peak_cycle_bytes)
      .def_ro("reserved_bytes", &WorkspaceStats::reserved_bytes)
      .def_ro("cycles", &WorkspaceStats::cycles);

  nb::class_<WorkspaceScope>(module, "WorkspaceScope")
      .def("allocate",
           [](const WorkspaceScope& self, DType dtype, const std::vector<std::int64_t>& shape,
              bool zeroed) { return self.allocate(dtype, shape, {.zeroed = zeroed}); })
      .def("close", &WorkspaceScope::close);

  nb::class_<Workspace>(module, "Workspace")
      .def(
          "__init__",
          [](Workspace* self, const ContextHandle& handle, std::string_view name, Device device,
             std::size_t initial_bytes, std::optional<std::size_t> max_bytes, Spill spill) {
            const std::shared_ptr<Context> context = handle.open();
            const DeviceScope on_device(*context, device);
            const WorkspaceConfig config{.initial_bytes = initial_bytes,
                                         .max_bytes = max_bytes.value_or(unlimited),
                                         .spill = spill};
            new (self) Workspace(context->workspaces().get(name, config));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("open", &Workspace::open)
      .def("stats", [](const Workspace& self) { return self.stats(); });
  module.def("detach", [](const ContextHandle& handle, const Array& array) {
    return handle.open()->workspaces().detach(array);
  });
}

}  // namespace repliq::python
