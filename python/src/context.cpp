#include "module.hpp"

namespace repliq::python {
namespace {

void bind_options(nb::module_& module) {
  nb::enum_<Deltas>(module, "Deltas")
      .value("off", Deltas::off)
      .value("auto", Deltas::automatic)
      .value("always", Deltas::always);
  nb::enum_<LogLevel>(module, "LogLevel")
      .value("debug", LogLevel::debug)
      .value("info", LogLevel::info)
      .value("warn", LogLevel::warn)
      .value("error", LogLevel::error)
      .value("off", LogLevel::off);

  using PythonAllGather = std::function<std::vector<nb::bytes>(nb::bytes)>;
  using PythonLogger = std::function<void(LogLevel, int, std::string_view, std::string_view)>;
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def_rw("devices", &Options::devices)
      .def_rw("timeout", &Options::timeout)
      .def_rw("stall_warning", &Options::stall_warning)
      .def_rw("nccl", &Options::nccl)
      .def_rw("nccl_fetch", &Options::nccl_fetch)
      .def_rw("deltas", &Options::deltas)
      .def_rw("shared_memory", &Options::shared_memory)
      .def_rw("chunk_bytes", &Options::chunk_bytes)
      .def_rw("bucket_bytes", &Options::bucket_bytes)
      .def_rw("threads", &Options::threads)
      .def_rw("log_level", &Options::log_level)
      .def_rw("trace", &Options::trace)
      .def_rw("memory_limit", &Options::memory_limit)
      .def_rw("cache_limit", &Options::cache_limit)
      .def_rw("alone", &Options::alone)
      .def_rw("one_gpu", &Options::one_gpu)
      .def_rw("preferred_gpu", &Options::preferred_gpu)
      .def_rw("rendezvous", &Options::rendezvous)
      .def_rw("rank", &Options::rank)
      .def_rw("world_size", &Options::world_size)
      .def_rw("token", &Options::token)
      .def_rw("interface", &Options::interface)
      .def_rw("start_timeout", &Options::start_timeout)
      .def_rw("survive", &Options::survive)
      .def_rw("heartbeat_timeout", &Options::heartbeat_timeout)
      .def_rw("replacement", &Options::replacement)
      .def("leaves_it_to_mpi", leaves_ranks_to_mpi)
      .def("start_timeout_over_tcp", start_timeout_of)
      .def("set_all_gather",
           [](Options& options, PythonAllGather all_gather) {
             options.all_gather = [all_gather = std::move(all_gather)](const std::string& own) {
               const nb::gil_scoped_acquire gil;
               std::vector<std::string> all;
               for (const nb::bytes& part : all_gather(nb::bytes(own.data(), own.size())))
                 all.emplace_back(part.c_str(), part.size());
               return all;
             };
           })
      .def("set_logger", [](Options& options, PythonLogger logger) {
        options.logger = [logger = std::move(logger)](const LogLine& line) {
          if (nb::is_alive()) logger(line.level, line.rank, line.device, line.message);
        };
      });
  module.def("parse_size", parse_size);
}

}  // namespace

Options with_python_habits(Options options) {
  options.interrupt = python_was_interrupted;
  options.mappable_replicas = true;
  return options;
}

ContextHandle::ContextHandle(Options options, std::optional<MPI_Fint> communicator) {
  options = with_python_habits(std::move(options));
  const WithoutGil blocking;
  context_ = communicator
                 ? std::make_shared<Context>(communicator_from_fortran(*communicator), options)
                 : std::make_shared<Context>(options);
  keep_open();
}

ContextHandle::ContextHandle(const Follower& follower)
    : follows_(true), context_(follower.shared_context()) {
  keep_open();
}

void ContextHandle::keep_open() {
  open_ = {context_.get(),
           [context = context_, in_haste = in_haste_](Context*) { context->close(*in_haste); }};
}

ContextHandle::~ContextHandle() {
  if (follows_ && open_) {
    const WithoutGil blocking;  // Its threads may be waiting to log.
    open_ = nullptr;
  }
  // Any other is never closed, not even as the process exits.
  if (open_) static_cast<void>(new (std::nothrow) std::shared_ptr<Context>(std::move(open_)));
}

std::shared_ptr<Context> ContextHandle::open() const {
  if (!open_) reject("the context has been closed");
  return open_;
}

void ContextHandle::close(bool in_haste) {
  std::shared_ptr<Context> last = std::move(open_);
  {
    const WithoutGil blocking;
    if (last) *in_haste_ = in_haste;
    last = nullptr;
  }
  raise_pending_interrupt();
}

void bind_context(nb::module_& module) {
  bind_options(module);
  nb::class_<MemoryStats>(module, "MemoryStats", "What one allocator holds.")
      .def_ro("live_bytes", &MemoryStats::live_bytes)
      .def_ro("pending_bytes", &MemoryStats::pending_bytes)
      .def_ro("cached_bytes", &MemoryStats::cached_bytes)
      .def_ro("reserved_bytes", &MemoryStats::reserved_bytes)
      .def_ro("peak_live_bytes", &MemoryStats::peak_live_bytes)
      .def_ro("peak_reserved_bytes", &MemoryStats::peak_reserved_bytes)
      .def_ro("hits", &MemoryStats::hits)
      .def_ro("misses", &MemoryStats::misses);

  nb::class_<StoreLoss>(module, "StoreLoss")
      .def_ro("store", &StoreLoss::store)
      .def_ro("writer_was_lost", &StoreLoss::writer_was_lost)
      .def_ro("newest_version", &StoreLoss::newest_version)
      .def_ro("restored_version", &StoreLoss::restored_version);
  nb::class_<Regrouping>(module, "Regrouping")
      .def_ro("newcomers", &Regrouping::newcomers)
      .def_ro("stores", &Regrouping::stores);

  nb::class_<Question>(module, "Question")
      .def_ro("newcomer", &Question::newcomer)
      .def_ro("text", &Question::text)
      .def_ro("own_host", &Question::own_host);

  // An address, its bytes, and whether they are in host memory and not on the first device.
  using Extent = std::tuple<std::uintptr_t, std::int64_t, bool>;
  using Checksums = std::shared_future<std::vector<std::uint64_t>>;
  nb::class_<Checksums>(module, "Checksums")
      .def(
          "get", [](const Checksums& checksums) { return checksums.get(); }, Blocking());

  using Self = const ContextHandle&;
  nb::class_<ContextHandle>(module, "Context")
      .def(nb::init<Options, std::optional<MPI_Fint>>(), nb::arg(), nb::arg().none())
      .def(nb::init<const Follower&>())
      .def("close", &ContextHandle::close)
      .def("fail", [](Self self, const std::string& cause) { self.context().fail(cause); })
      .def_prop_ro("closed", &ContextHandle::closed)
      .def_prop_ro("failed", [](Self self) { return self.context().failed(); })
      .def_prop_ro("rank", [](Self self) { return self.open()->rank(); })
      .def_prop_ro("ranks", [](Self self) { return self.open()->ranks(); })
      .def_prop_ro("node", [](Self self) { return self.open()->node(); })
      .def_prop_ro("nodes", [](Self self) { return self.open()->nodes(); })
      .def_prop_ro("local_rank", [](Self self) { return self.open()->local_rank(); })
      .def_prop_ro("devices",
                   [](Self self) {
                     const std::span devices = self.context().devices();
                     return std::vector(devices.begin(), devices.end());
                   })
      .def(
          "counters_json", [](Self self) { return to_json(self.context().counters()); }, Brief())
      .def(
          "memory_stats",
          [](Self self, Device device) { return self.open()->memory().stats(device); }, Brief())
      .def("all_gather",
           [](Self self, const nb::bytes& own) {
             const std::shared_ptr<Context> context = self.open();
             const std::string_view bytes(own.c_str(), own.size());
             std::vector<std::string> gathered;
             {
               const WithoutGil blocking;
               gathered = context->all_gather(bytes);
             }
             std::vector<nb::bytes> all;
             for (const std::string& part : gathered) all.emplace_back(part.data(), part.size());
             return all;
           })
      .def_prop_ro("collective_calls", [](Self self) { return self.open()->collective_calls(); })
      .def_prop_ro("survives", [](Self self) { return self.context().survives(); })
      .def_prop_ro("is_newcomer", [](Self self) { return self.context().is_newcomer(); })
      .def_prop_ro("should_regroup", [](Self self) { return self.context().should_regroup(); })
      .def("regroup",
           [](Self self) {
             const std::shared_ptr<Context> context = self.open();
             const WithoutGil blocking;
             return context->regroup();
           })
      .def("commit_step",
           [](Self self) {
             const std::shared_ptr<Context> context = self.open();
             const WithoutGil blocking;
             context->commit_step();
           })
      .def("abort_step",
           [](Self self) {
             const std::shared_ptr<Context> context = self.open();
             const WithoutGil blocking;
             context->abort_step();
           })
      .def("ask_members",
           [](Self self, std::string_view question) {
             const std::shared_ptr<Context> context = self.open();
             const WithoutGil blocking;
             return context->ask_members(question);
           })
      .def("questions", [](Self self) { return self.open()->questions(); })
      .def("answer", [](Self self, const Question& question,
                        std::string_view text) { self.open()->answer(question, text); })
      .def("digests",
           [](Self self, const std::vector<Array>& arrays, Stream stream) {
             const std::shared_ptr<Context> context = self.open();
             const WithoutGil blocking;
             return context->memory().digests(arrays, stream);
           })
      .def("checksums",
           [](Self self, const std::vector<Extent>& extents, Stream stream, std::size_t threads) {
             const std::shared_ptr<Context> context = self.open();
             const WithoutGil blocking;
             std::vector<Array> arrays;
             arrays.reserve(extents.size());
             for (const auto& [address, bytes, is_on_host] : extents) {
               // NOLINTNEXTLINE(performance-no-int-to-ptr)
               arrays.push_back(Array::borrow(reinterpret_cast<const void*>(address), DType::u8,
                                              {bytes}, is_on_host ? Device{} : context->device(0)));
             }
             return context->memory().checksums(arrays, stream, threads);
           })
      .def("confirm_membership",
           [](Self self) {
             const WithoutGil blocking;
             self.context().confirm_membership();
           })
      .def("synchronize",
           [](Self self) {
             const WithoutGil blocking;
             self.context().synchronize();
           })
      .def("reclaim",
           [](Self self) {
             const std::shared_ptr<Context> context = self.open();
             const WithoutGil blocking;
             context->memory().reclaim();
           })
      .def(
          "mark",
          [](Self self, Device device, Stream stream) {
            return Mark(self.context(), device, stream);
          },
          Brief())
      .def(
          "refuse",
          [](Self self, std::string_view call, std::string_view cause) {
            self.context().refuse(call, cause);
          },
          Blocking());

  module.def("skip_mpi_finalize", skip_mpi_finalize);
}

}  // namespace repliq::python
