#include "module.hpp"

namespace repliq::python {

void bind_following(nb::module_& module) {
  nb::class_<ServerStatus>(module, "ServerStatus")
      .def("json", [](const ServerStatus& self) { return to_json(self); })
      .def("prometheus", to_prometheus);
  module.def("ask_status", ask_status, nb::arg(), nb::arg().none(), nb::arg(), Blocking());

  nb::class_<ConnectionStatus>(module, "ConnectionStatus")
      .def_ro("connected", &ConnectionStatus::connected)
      .def_ro("cause", &ConnectionStatus::cause)
      .def_ro("seconds_cut_off", &ConnectionStatus::seconds_cut_off)
      .def_ro("server_version", &ConnectionStatus::server_version)
      .def_ro("reconnections", &ConnectionStatus::reconnections);
  nb::class_<Follower, Store>(module, "Follower")
      .def("connection", &Follower::connection, Blocking());
  module.def("follow", [](std::string_view address, const Options& options, const std::string& name,
                          bool relay) {
    const Options own = with_python_habits(options);
    const WithoutGil blocking;
    return follow(address, own, {name, relay});
  });
}

}  // namespace repliq::python
