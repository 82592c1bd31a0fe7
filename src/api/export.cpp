#include <atomic>

#include <repliq/interop.hpp>

#include "api/access.hpp"
#include "api/context_state.hpp"
#include "core/array_access.hpp"
#include "memory/array_copy.hpp"
#include "memory/new_array.hpp"

namespace repliq::detail {
namespace {

/// Happens when the consumer has let go of an array, and its stream has got that far. Until then
/// not even a workspace uses the memory again.
class Returned final : public Completion {
 public:
  void end(Event last_use) noexcept {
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
  Event last_use_;
  std::atomic<bool> ended_ = false;
};

/// Unless the `consumer` stream `lasts`, it may be destroyed before the lease ends.
std::shared_ptr<const void> lease_out(const Pools& pools, const Array& array, Stream consumer,
                                      bool lasts) {
  const auto& storage = ArrayAccess::storage(array);
  if (!storage) return nullptr;
  const ThreadQueue queue(Queue{array.device(), consumer});
  const auto returned = std::make_shared<Returned>();
  storage->hold_until(returned);
  return {
      returned.get(),
      [backend = pools.shared_backend(), array, queue, lasts, returned](const void*) {
        try {
          if (array.device().is_host()) return returned->end(nullptr);
          returned->end(lasts ? backend->record(queue.get()) : backend->record_all(array.device()));
        } catch (const std::exception&) {
          returned->end(never());
        }
      }};
}

/// A view through which no write can reach a host replica. Null if a copy should serve instead.
std::shared_ptr<const std::byte> map_replica(const ContextState& state, const Array& replica,
                                             const ExportOptions& options) {
  if (!replica.contiguous()) return nullptr;
  const ConstBytes bytes(bytes_of(replica), replica.bytes());
  const bool may_copy = options.copy != false;
  constexpr std::size_t quicker_to_copy = 64 * kib;
  if (may_copy && bytes.size() < quicker_to_copy) return nullptr;
  const auto arena = state.local->pools->pinned_arenas().holding(bytes.data());
  if (!arena) return nullptr;
  if (std::shared_ptr<std::byte> mapping = arena->map_privately(bytes)) return mapping;
  // Mappings have run out, which takes so many exports that large copies would fill the machine.
  if (!options.knows_read_only || (may_copy && bytes.size() <= 2 * quicker_to_copy)) return nullptr;
  return {arena->read_only(bytes.data()), [](auto* /*part of the arena*/) {}};
}

}  // namespace
}  // namespace repliq::detail

namespace repliq {

Mark::Mark(const Context& context, Device device, Stream stream)
    : event_(detail::Access::state(context)->local->backend().record({device, stream})) {}

void Mark::wait() const { detail::wait(event_); }

void order_after_writes(const Context& context, const Array& array, const Mark& written,
                        Stream stream) {
  detail::Backend& backend =
      detail::Access::state(context)->local->pools->backend_of(array.device());
  backend.order_after({array.device(), stream}, detail::Access::event(written));
  follow_home(backend, array, {array.device(), stream});
}

std::optional<ExportedArray> export_array(const Context& context, const Array& array,
                                          const ExportOptions& options) {
  using namespace detail;
  const ContextState& state = *Access::state(context);
  Pools& pools = *state.local->pools;
  const Queue queue{array.device(), options.stream.value_or(Stream{})};
  const bool is_replica = !array.writable();
  array.require_valid();

  // Consumers may ignore the read-only flag, so they get a replica itself only if they insist.
  bool copies = options.copy.value_or(is_replica || options.to_host);
  if (is_replica && queue.device.is_host() && options.copy != true && array.bytes() > 0) {
    if (const auto mapping = map_replica(state, array, options)) {
      return ExportedArray{array, mapping.get(), true, false,
                           std::make_shared<std::pair<Array, decltype(mapping)>>(array, mapping)};
    }
    if (!std::exchange(copies, true)) return std::nullopt;
  }
  if (!queue.device.is_host() && (options.stream || copies))
    order_after_writes(context, array, options.written, queue.stream);
  const bool lasts = options.stream_lasts || is_built_in(queue.stream);
  if (!copies)
    return ExportedArray{array, array.data(), is_replica, false,
                         lease_out(pools, array, queue.stream, lasts)};

  // Memory goes back to the stream that it was allocated for, which must exist by then.
  Queue target = lasts ? queue : pools.backend().queue(queue.device, Lane::peer);
  if (options.to_host) target = {};
  const Array copy = allocate_array(pools, array.dtype(), array.shape(), target, {});
  copy_array(pools, copy, array, queue.stream);
  if (!options.stream) wait(pools.backend_of(queue.device).record(queue));
  // On the host, whether a replica can be written should not depend on its size.
  const bool stands_for_mapping = queue.device.is_host() && options.copy != true;
  return ExportedArray{copy, copy.data(), stands_for_mapping, true,
                       lease_out(pools, copy, queue.stream, lasts)};
}

}  // namespace repliq
