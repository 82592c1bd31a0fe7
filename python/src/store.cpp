#include "module.hpp"

namespace repliq::python {
namespace {

using Names = std::vector<std::string>;
using Path = std::filesystem::path;

void bind_reports(nb::module_& module) {
  nb::class_<SyncReport>(module, "SyncReport")
      .def_ro("version", &SyncReport::version)
      .def_ro("arrays", &SyncReport::arrays)
      .def_ro("bytes", &SyncReport::bytes)
      .def_ro("transports", &SyncReport::transports);
  using Mismatch = VerifyReport::Mismatch;
  nb::class_<Mismatch>(module, "Mismatch")
      .def_ro("name", &Mismatch::name)
      .def_ro("rank", &Mismatch::rank)
      .def_ro("device", &Mismatch::device)
      .def_ro("repaired", &Mismatch::repaired);
  nb::class_<VerifyReport>(module, "VerifyReport")
      .def_ro("version", &VerifyReport::version)
      .def_ro("digest", &VerifyReport::digest)
      .def_ro("replicas", &VerifyReport::replicas)
      .def_ro("mismatches", &VerifyReport::mismatches);
  nb::class_<CheckpointInfo>(module, "CheckpointInfo")
      .def_ro("files", &CheckpointInfo::files)
      .def_ro("arrays", &CheckpointInfo::arrays)
      .def_ro("metadata", &CheckpointInfo::metadata)
      .def_ro("warnings", &CheckpointInfo::warnings);
  module.def("inspect", inspect, Blocking());
}

void bind_snapshot(nb::module_& module) {
  nb::class_<Prefetch>(module, "Prefetch", "Arrays on their way to a device.")
      .def("done", &Prefetch::done, Blocking())
      .def("wait", &Prefetch::wait, Blocking());
  module.attr("UNSAVED") = unsaved_prefix;
  nb::class_<Snapshot>(module, "Snapshot")
      .def_prop_ro("version", &Snapshot::version)
      .def_prop_ro("id", &Snapshot::id)
      .def_prop_ro("writer_version", &Snapshot::writer_version)
      .def_prop_ro("size", &Snapshot::size)
      .def("info", &Snapshot::info)
      .def_prop_ro("metadata", &Snapshot::metadata)
      .def("contains", &Snapshot::contains)
      .def("arrays", &Snapshot::list)
      .def("unsaved_arrays", &Snapshot::list_unsaved)
      .def("get", nb::overload_cast<std::string_view, Device>(&Snapshot::get, nb::const_),
           Blocking())
      .def("get_box",
           nb::overload_cast<std::string_view, const Box&, Device>(&Snapshot::get_box, nb::const_),
           Blocking())
      .def("is_resident", nb::overload_cast<std::string_view, const Box&, Device>(
                              &Snapshot::is_resident, nb::const_))
      .def(
          "prefetch_boxes",
          [](const Snapshot& self, const std::vector<NamedBox>& boxes,
             std::optional<Device> device) {
            return self.prefetch_boxes(boxes, device.value_or(Device{}));
          },
          nb::arg(), nb::arg().none(), Blocking())
      .def("prefetch", nb::overload_cast<const Names&, Device>(&Snapshot::prefetch, nb::const_),
           Blocking())
      .def(
          "save",
          [](const Snapshot& self, const Path& path, std::size_t shard_bytes) {
            save(self, path, {.shard_bytes = shard_bytes});
          },
          Blocking());
}

void bind_transaction(nb::module_& module) {
  nb::class_<CommitOptions>(module, "CommitOptions")
      .def(nb::init<std::optional<DType>, Names, Metadata>(), nb::arg().none(), nb::arg(),
           nb::arg());
  nb::class_<Transaction>(module, "Transaction")
      .def("set", nb::overload_cast<std::string_view, const Array&, Stream>(&Transaction::set),
           Blocking())
      .def("erase", &Transaction::erase)
      .def("rename", &Transaction::rename)
      .def("set_metadata", &Transaction::set_metadata)
      .def("commit", &Transaction::commit, Blocking());
}

}  // namespace

void bind_store(nb::module_& module) {
  bind_reports(module);
  bind_snapshot(module);
  bind_transaction(module);
  nb::class_<Store>(module, "Store")
      .def(
          "__init__",
          [](Store* self, const ContextHandle& handle, std::string_view name, bool lazy, int writer,
             std::optional<std::size_t> pin_limit) {
            const std::shared_ptr<Context> context = handle.open();
            const WithoutGil blocking;
            new (self)
                Store(*context, name,
                      {lazy ? Sync::lazy : Sync::immediate, writer, pin_limit.value_or(unlimited)});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_prop_ro("writer", &Store::writer)
      .def_prop_ro("version", &Store::version, Brief())
      .def_prop_ro("name", &Store::name)
      .def("snapshot", &Store::snapshot, Brief())
      .def("require_live_writer", &Store::require_live_writer)
      .def("wait_for", &Store::wait_for, Blocking())
      .def("get", nb::overload_cast<std::string_view, Device>(&Store::get, nb::const_), Blocking())
      .def("begin", &Store::begin, Brief())
      .def("sync", nb::overload_cast<>(&Store::sync), Blocking())
      .def("sync_names", nb::overload_cast<const Names&>(&Store::sync), Blocking())
      .def("broadcast", &Store::broadcast, Blocking())
      .def("commit_shards", &Store::commit_shards, Blocking())
      .def("hand_over", &Store::hand_over, Blocking())
      .def("verify", &Store::verify, Blocking())
      .def("repair", &Store::repair, Blocking())
      .def(
          "load",
          [](Store& self, const Path& path, int root, bool replace, bool on_devices, bool striped) {
            return load(self, path, {root, replace, {}, on_devices, striped});
          },
          Blocking())
      .def(
          "save_all",
          [](Store& self, const Path& path, std::size_t shard_bytes) {
            save_all(self, path, {.shard_bytes = shard_bytes});
          },
          Blocking())
      .def(
          "serve",
          [](Store& self, std::string_view address, std::optional<std::string> token,
             std::chrono::milliseconds lease, std::optional<std::size_t> pin_limit) {
            return self.serve(address, {std::move(token), lease, pin_limit});
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(), Blocking())
      .def("stop_serving", &Store::stop_serving, Blocking())
      .def("status", &Store::status, Blocking())
      .def("checkout", &Store::checkout, Blocking())
      .def("refuse", &Store::refuse, Blocking());
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def("__init__",
           [](Checkpoint* self, const ContextHandle& handle, const Path& path, int root) {
             const std::shared_ptr<Context> context = handle.open();
             const WithoutGil blocking;
             new (self) Checkpoint(*context, path, {.root = root, .replace = true});
           })
      .def("arrays", &Checkpoint::arrays)
      .def("load", &Checkpoint::load, Blocking());
}

}  // namespace repliq::python
