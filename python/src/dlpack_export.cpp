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
  bool open_ended() const override { return !ended_ || is_open_ended(last_use_); }
  const Completion* recorded() const override { return last_use_.get(); }

 private:
  detail::Event last_use_;
  std::atomic<bool> ended_ = false;
};

/// All that a capsule keeps alive.
class Export {
 public:
  /// There is no `consumer` if its stream may be destroyed before it lets go.
  Export(std::shared_ptr<detail::Pools> pools, Array array, std::optional<Stream> consumer,
         std::shared_ptr<const std::byte> mapping)
      : pools_(std::move(pools)),
        array_(std::move(array)),
        mapping_(std::move(mapping)),
        strides_(array_.strides()) {
    if (consumer) consumer_.emplace(Queue{array_.device(), *consumer});
    if (const auto& storage = detail::ArrayAccess::storage(array_); storage && !mapping_)
      storage->hold_until(lease_ = std::make_shared<Lease>());
  }
  ~Export() {
    if (lease_) lease_->end(end_of_use());
  }
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;

  dlpack::Tensor describe() const {
    const Device device = array_.device();
    void* data = const_cast<void*>(mapping_ ? mapping_.get() : array_.data());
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
  detail::Event end_of_use() const noexcept try {
    detail::Backend& backend = pools_->backend_of(array_.device());
    return consumer_ ? backend.record(consumer_->get()) : backend.record_all(array_.device());
  } catch (const std::exception&) {
    return detail::never();
  }

  std::shared_ptr<detail::Pools> pools_;
  Array array_;
  std::optional<detail::ThreadQueue> consumer_;
  std::shared_ptr<const std::byte> mapping_;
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

/// The arguments of `__dlpack__`.
struct Request {
  /// None if the consumer sees to the order itself.
  std::optional<Stream> stream;
  /// Whether that stream is known to last as long as the process.
  bool stream_lasts;
  bool to_host;
  std::optional<bool> copy;
  /// Whether the consumer can be told that an array is read-only.
  bool versioned;
};

const detail::SharedArena* arena_with(const detail::ContextState& state, const std::byte* address) {
  const detail::SharedArena* own = state.local->pools->arena();
  if (own != nullptr && own->contains(address)) return own;
  for (const auto& [rank, arena] : state.group->fabric().shared.others) {
    if (arena->contains(address)) return arena.get();
  }
  return nullptr;
}

/// A view through which no write can reach a host replica. Null if a copy should serve instead.
std::shared_ptr<const std::byte> map_replica(const detail::ContextState& state,
                                             const Array& replica, const Request& request) {
  const detail::ConstBytes bytes(detail::bytes_of(replica), replica.bytes());
  const bool may_copy = request.copy != false;
  constexpr std::size_t quicker_to_copy = 64 * detail::kib;
  const detail::SharedArena* arena = arena_with(state, bytes.data());
  if (arena == nullptr || (may_copy && bytes.size() < quicker_to_copy)) return nullptr;
  if (std::shared_ptr<std::byte> mapping = arena->map_privately(bytes)) return mapping;
  // Mappings have run out, which takes so many exports that large copies would fill the machine.
  if (!request.versioned || (may_copy && bytes.size() <= 2 * quicker_to_copy)) return nullptr;
  return {arena->read_only(bytes.data()), [](auto* /*part of the arena*/) {}};
}

/// Returns the flags too.
std::pair<std::unique_ptr<Export>, std::uint64_t> prepare(const detail::ContextState& state,
                                                          const Array& array, const Mark* written,
                                                          const Request& request) {
  detail::Pools& pools = *state.local->pools;
  const Queue queue{array.device(), request.stream.value_or(Stream{})};
  const bool is_replica = !array.writable();
  array.require_valid();

  // Consumers may ignore the read-only flag, so they get a replica itself only if they insist.
  bool copies = request.copy.value_or(is_replica || request.to_host);
  std::shared_ptr<const std::byte> mapping;
  if (is_replica && queue.device.is_host() && request.copy != true && array.bytes() > 0) {
    mapping = map_replica(state, array, request);
    if (!mapping && !copies) throw nb::buffer_error("this replica cannot be mapped, only copied");
    copies = !mapping;
  }
  if (!queue.device.is_host() && (request.stream || copies)) {
    if (written != nullptr) pools.backend().order_after(queue, written->event);
    follow_home(pools.backend(), array, queue);
  }
  const bool lasts = request.stream_lasts || detail::is_built_in(queue.stream);
  const std::optional<Stream> consumer = lasts ? std::optional(queue.stream) : std::nullopt;
  if (!copies) {
    return {std::make_unique<Export>(state.local->pools, array, consumer, std::move(mapping)),
            is_replica ? dlpack::read_only : 0};
  }

  // Memory goes back to the stream that it was allocated for, which must exist by then.
  Queue target = lasts ? queue : pools.backend().queue(queue.device, detail::Lane::peer);
  if (request.to_host) target = {};
  const Array copy = allocate_array(pools, array.dtype(), array.shape(), target, {});
  copy_array(pools, copy, array, queue.stream);
  if (!request.stream) wait(pools.backend_of(queue.device).record(queue));
  // On the host, whether a replica can be written should not depend on its size.
  const bool stands_for_mapping = queue.device.is_host() && request.copy != true;
  return {std::make_unique<Export>(state.local->pools, copy, request.to_host ? Stream{} : consumer,
                                   nullptr),
          dlpack::is_copy | (stands_for_mapping ? dlpack::read_only : 0)};
}

nb::object export_array(const ContextHandle& context, const Array& array, const Mark* written,
                        std::optional<Stream> stream, bool stream_lasts, bool to_host,
                        std::optional<bool> copy, bool versioned) {
  auto [exported, flags] = [&] {
    const WithoutGil blocking;
    return prepare(context.state(), array, written,
                   {stream, stream_lasts, to_host, copy, versioned});
  }();
  return versioned ? as_capsule(std::move(exported), dlpack::Managed{.flags = flags})
                   : as_capsule(std::move(exported), dlpack::LegacyManaged{});
}

}  // namespace

void bind_dlpack_export(nb::module_& module) {
  using namespace nb::literals;
  module.def("export_array", export_array, "context"_a, "array"_a, "written"_a.none(),
             "stream"_a.none(), "stream_lasts"_a, "to_host"_a, "copy"_a.none(), "versioned"_a);
  // For an array of repliq's own that is given back to it.
  module.def(
      "order_after_writes",
      [](const ContextHandle& context, const Array& array, const Mark* written, Stream stream) {
        detail::Backend& backend = context.state().local->pools->backend_of(array.device());
        if (written != nullptr) backend.order_after({array.device(), stream}, written->event);
        follow_home(backend, array, {array.device(), stream});
      },
      "context"_a, "array"_a, "written"_a.none(), "stream"_a);
}

}  // namespace repliq::python
