#include "module.hpp"

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace repliq::python;
  // Arrays may be alive at exit, in the hands of other libraries.
  nb::set_leak_warnings(false);
  module.attr("version") = REPLIQ_VERSION;
  // The wheel sets this if it has CUDA, but the machine lacks a library for it.
  module.attr("why_no_cuda") = "";
  bind_errors(module);
  bind_arrays(module);
  bind_context(module);
  bind_dlpack_import(module);
  bind_dlpack_export(module);
  bind_store(module);
  bind_following(module);
  bind_working_copy(module);
  bind_workspaces(module);
}
