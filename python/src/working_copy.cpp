#include "module.hpp"

namespace repliq::python {
namespace {

using Parts = std::vector<Contribution>;

/// A call in the background whose end, which waits for the other ranks, leaves the GIL to other
/// threads.
template <class Handle>
class Pending {
 public:
  explicit Pending(Handle handle) : handle_(std::move(handle)) {}
  Pending(Pending&&) noexcept = default;
  ~Pending() { drop(); }

  Handle& get() {
    if (!handle_) reject("this reduction has been dropped");
    return *handle_;
  }
  void drop() {
    const WithoutGil blocking;
    handle_.reset();
  }

 private:
  std::optional<Handle> handle_;
};
using PendingReduction = Pending<Reduction>;
using PendingMulticast = Pending<Multicast>;

void bind_multicast(nb::module_& module) {
  nb::enum_<MulticastRole>(module, "MulticastRole")
      .value("source", MulticastRole::source)
      .value("target", MulticastRole::target)
      .value("bystander", MulticastRole::bystander);
  nb::class_<PendingMulticast>(module, "Multicast")
      .def(
          "wait", [](PendingMulticast& self) { self.get().wait(); }, Blocking());
  module.def(
      "multicast", [](const Parts& parts, MulticastRole role) { multicast(parts, role); },
      Blocking());
  module.def("start_multicast", [](const Parts& parts, MulticastRole role) {
    const auto start = [&] {
      const WithoutGil blocking;
      return start_multicast(parts, role);
    };
    return PendingMulticast(start());
  });
}

void bind_reductions(nb::module_& module) {
  nb::class_<Contribution>(module, "Contribution").def(nb::init<WorkingCopy, double, Stream>());
  nb::class_<PendingReduction>(module, "Reduction")
      .def("ready", [](PendingReduction& self, std::string_view name) { self.get().ready(name); })
      .def("ready_on", [](PendingReduction& self, std::string_view name,
                          Device device) { self.get().ready(name, device); })
      .def(
          "wait", [](PendingReduction& self) { self.get().wait(); }, Blocking())
      .def("drop", &PendingReduction::drop);
  module.def(
      "average", [](const Parts& parts) { average(parts); }, Blocking());
  module.def(
      "sum", [](const Parts& parts) { sum(parts); }, Blocking());
  module.def(
      "broadcast", [](const Parts& parts, int root) { broadcast(parts, root); }, Blocking());
  module.def(
      "verify", [](const Parts& parts) { return verify(parts); }, Blocking());
  module.def("start_average",
             [](const Parts& parts) { return PendingReduction(start_average(parts)); });
  module.def("start_sum", [](const Parts& parts) { return PendingReduction(start_sum(parts)); });
}

}  // namespace

void bind_working_copy(nb::module_& module) {
  nb::class_<StagedPull>(module, "StagedPull")
      .def("done", &StagedPull::done, Blocking())
      .def("wait", &StagedPull::wait, Blocking())
      .def("apply", &StagedPull::apply, Blocking());
  nb::class_<WorkingCopy>(module, "WorkingCopy")
      .def_static(
          "allocate",
          [](const ContextHandle& handle, Device device, const std::vector<ArrayInfo>& arrays) {
            const std::shared_ptr<Context> context = handle.open();
            const WithoutGil blocking;
            return WorkingCopy(*context, device, arrays);
          })
      .def_static("lend",
                  [](const ContextHandle& handle, const std::vector<NamedArray>& arrays) {
                    return WorkingCopy(*handle.open(), arrays);
                  })
      .def_static("lend_addresses",
                  [](const ContextHandle& handle, std::vector<NamedArray> arrays) {
                    for (auto& [name, array] : arrays) {
                      array = Array::borrow(array.mutable_data(), array.dtype(), array.shape(),
                                            array.device(), array.strides());
                    }
                    return WorkingCopy(*handle.open(), arrays);
                  })
      .def_static("of_shards",
                  [](const ContextHandle& handle, const std::vector<Shard>& shards) {
                    return WorkingCopy::of_shards(*handle.open(), shards);
                  })
      .def_prop_ro("is_sharded", &WorkingCopy::is_sharded)
      .def("commit", &WorkingCopy::commit, Blocking())
      .def("zeros_like", &WorkingCopy::zeros_like, Blocking())
      .def_prop_ro("device", &WorkingCopy::device)
      .def_prop_ro("valid", &WorkingCopy::valid)
      .def("arrays", &WorkingCopy::arrays)
      .def("forget_origins", &WorkingCopy::forget_origins)
      .def("zero", &WorkingCopy::zero, Blocking())
      .def(
          "pull",
          [](WorkingCopy& self, const Snapshot& snapshot, Stream stream, bool everything,
             bool stage_on_host, bool cast) {
            return self.pull(snapshot, stream, {everything, stage_on_host, cast});
          },
          Blocking())
      .def(
          "stage",
          [](WorkingCopy& self, const Snapshot& snapshot, bool everything, bool stage_on_host,
             bool cast) {
            return self.stage(snapshot, {everything, stage_on_host, cast});
          },
          Blocking())
      .def("broadcast", &WorkingCopy::broadcast, Blocking())
      .def(
          "write_to",
          [](const WorkingCopy& self, Transaction& change, Stream stream) {
            change.set(self, stream);
          },
          Blocking());
  bind_reductions(module);
  bind_multicast(module);
}

}  // namespace repliq::python
