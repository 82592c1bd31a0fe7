#include <atomic>

#include "core/array_access.hpp"
#include "dlpack.hpp"
#include "memory/array_copy.hpp"
#include "memory/new_array.hpp"
#include "module.hpp"

namespace repliq::python {
namespace {

using detail::Queue;

/// Happens when the consumer has let go of an array, and its stream has got that far. Until then
/// not even a workspace uses the memory again.
class Lease final : public detail::Completion {
 public:
  void end(detail::Event last_use) noexcept {
    last_use_ = std::move(last_use);
    ended_ = true;
  }
  bool done() const override { return ended_ && detail::done(last_use_); }
  void wait() const override {
    if (ended_) detail::wait(last_use_);
  }
  bool open_ended() const override { return true; }

 private:
  detail::Event last_use_;
  std::atomic<bool> ended_ = false;
};

/// All that a capsule keeps alive.
class Export {
 public:
  Export(std::shared_ptr<detail::Pools> pools, Array array, Stream consumer,
         std::shared_ptr<std::byte> mapping)
      : pools_(std::move(pools)),
        array_(std::move(array)),
        consumer_({array_.device(), consumer}),
        mapping_(std::move(mapping)),
        strides_(array_.strides()) {
    if (const auto& storage = detail::ArrayAccess::storage(array_); storage && !mapping_)
      storage->hold_until(lease_ = std::make_shared<Lease>());
  }
  ~Export() {
    if (lease_) lease_->end(record_or_never(pools_->backend_of(array_.device()), consumer_.get()));
  }
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;

  dlpack::Tensor describe() const {
    const Device device = array_.device();
    void* data = mapping_ ? mapping_.get() : const_cast<void*>(array_.data());
    return {.data = array_.bytes() > 0 ? data : nullptr,
            .device = {device.is_host() ? dlpack::cpu : dlpack::cuda,
                       device.is_host() ? 0 : device.ordinal()},
            .ndim = static_cast<std::int32_t>(array_.shape().size()),
            .dtype = {dlpack::types[static_cast<std::size_t>(array_.dtype())].code,
                      static_cast<std::uint8_t>(bits(array_.dtype())), 1},
            .shape = const_cast<std::int64_t*>(array_.shape().data()),
            .strides = const_cast<std::int64_t*>(strides_.data())};
  }

 private:
  std::shared_ptr<detail::Pools> pools_;
  Array array_;
  detail::ThreadQueue consumer_;
  std::shared_ptr<std::byte> mapping_;
  Strides strides_;
  std::shared_ptr<Lease> lease_;
};

template <class Managed>
nb::object as_capsule(std::unique_ptr<Export> exported, Managed fields) {
  auto managed = std::make_unique<Managed>(fields);
  managed->tensor = exported->describe();
  managed->deleter = [](Managed* self) {
    delete static_cast<Export*>(self->owner);
    delete self;
  };
  PyObject* capsule = PyCapsule_New(managed.get(), Managed::name, [](PyObject* dying) {
    if (PyCapsule_IsValid(dying, Managed::name) == 0) return;  // A consumer has taken it.
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(dying, Managed::name));
    unused->deleter(unused);
  });
  if (capsule == nullptr) throw nb::python_error();
  managed.release()->owner = exported.release();
  return nb::steal(capsule);
}

std::shared_ptr<std::byte> map_privately(const detail::Runtime& runtime, const Array& replica) {
  const detail::ConstBytes bytes(detail::bytes_of(replica), replica.bytes());
  std::shared_ptr<std::byte> mapping;
  if (runtime.pools->arena() != nullptr) mapping = runtime.pools->arena()->map_privately(bytes);
  for (const auto& [rank, arena] : runtime.shared.others) {
    if (!mapping) mapping = arena->map_privately(bytes);
  }
  return mapping;
}

/// The arguments of `__dlpack__`.
struct Request {
  /// None if the consumer sees to the order itself.
  std::optional<Stream> stream;
  bool to_host;
  std::optional<bool> copy;
};

/// Returns the flags too.
std::pair<std::unique_ptr<Export>, std::uint64_t> prepare(const detail::Runtime& runtime,
                                                          const Array& array, const Mark* written,
                                                          const Request& request) {
  detail::Pools& pools = *runtime.pools;
  const Queue queue{array.device(), request.stream.value_or(Stream{})};
  const bool is_replica = !array.writable();
  array.require_valid();

  // Consumers may ignore the read-only flag, so they get a replica itself only if they insist.
  bool copies = request.copy.value_or(is_replica || request.to_host);
  std::shared_ptr<std::byte> mapping;
  if (is_replica && queue.device.is_host() && request.copy != true && array.bytes() > 0) {
    // A process may have only so many mappings, and a small array is quicker to copy.
    constexpr std::size_t worth_mapping = 64 * detail::kib;
    if (!copies || array.bytes() >= worth_mapping) mapping = map_privately(runtime, array);
    if (!mapping && !copies) throw nb::buffer_error("this replica cannot be mapped, only copied");
    copies = !mapping;
  }
  if (!queue.device.is_host() && (request.stream || copies)) {
    if (written != nullptr) pools.backend().order_after(queue, written->event);
    follow_home(pools.backend(), array, queue);
  }
  if (!copies) {
    return {std::make_unique<Export>(runtime.pools, array, queue.stream, std::move(mapping)),
            is_replica ? dlpack::read_only : 0};
  }

  const Queue target = request.to_host ? Queue{} : queue;
  const Array copy = allocate_array(pools, array.dtype(), array.shape(), target, {});
  copy_array(pools, copy, array, queue.stream);
  if (!request.stream) wait(pools.backend_of(queue.device).record(queue));
  // On the host, whether a replica can be written should not depend on its size.
  const bool stands_for_mapping = queue.device.is_host() && request.copy != true;
  return {std::make_unique<Export>(runtime.pools, copy, target.stream, nullptr),
          dlpack::is_copy | (stands_for_mapping ? dlpack::read_only : 0)};
}

nb::object export_array(const ContextHandle& context, const Array& array, const Mark* written,
                        std::optional<Stream> stream, bool to_host, std::optional<bool> copy,
                        bool versioned) {
  auto [exported, flags] = [&] {
    const WithoutGil blocking;
    return prepare(context.runtime(), array, written, {stream, to_host, copy});
  }();
  return versioned ? as_capsule(std::move(exported), dlpack::Managed{.flags = flags})
                   : as_capsule(std::move(exported), dlpack::LegacyManaged{});
}

}  // namespace

void bind_dlpack_export(nb::module_& module) {
  using namespace nb::literals;
  module.def("export_array", export_array, "context"_a, "array"_a, "written"_a.none(),
             "stream"_a.none(), "to_host"_a, "copy"_a.none(), "versioned"_a);
  // For an array of repliq's own that is given back to it.
  module.def(
      "order_after_writes",
      [](const ContextHandle& context, const Array& array, const Mark* written, Stream stream) {
        detail::Backend& backend = context.runtime().pools->backend_of(array.device());
        if (written != nullptr) backend.order_after({array.device(), stream}, written->event);
        follow_home(backend, array, {array.device(), stream});
      },
      "context"_a, "array"_a, "written"_a.none(), "stream"_a);
}

}  // namespace repliq::python
