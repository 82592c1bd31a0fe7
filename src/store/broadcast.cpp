#include "store/broadcast.hpp"

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"
#include "store/store_state.hpp"

namespace repliq::detail {
namespace {

/// Positions in it are addresses.
class HostMemory final : public Origin {
  void read(std::uint64_t position, Bytes out) const override {
    const auto* source = reinterpret_cast<const std::byte*>(position);  // NOLINT(*-no-int-to-ptr)
    copy_bytes(out.data(), {source, out.size()});
  }
};

void write_arrays(Draft& draft, std::span<const NamedArray> arrays, Stream stream) {
  static const HostMemory host_memory;
  for (const auto& [name, value] : arrays) {
    // The caller waits for the whole call, so plain host memory can be read while it is being sent.
    if (value && value.valid() && value.device().is_host() && value.contiguous()) {
      draft.set(draft.packer().reserve(name, value.dtype(), value.shape(), host_memory,
                                       reinterpret_cast<std::uintptr_t>(value.data())));
    } else {
      draft.set(draft.packer().copy_in(name, value, stream));
    }
  }
}

void check_expectations(const Version& next, std::span<const NamedArray> arrays, int root) {
  for (const auto& [name, value] : arrays) {
    const Revision* found = next.arrays.find(name);
    if (found == nullptr) {
      fail(ErrorCode::mismatch,
           "array {} is expected here, but the root, rank {}, does not have it", quote(name), root);
    }
    const Revision& sent = *found;
    if (value && (sent.dtype != value.dtype() || Shape(sent.shape) != value.shape())) {
      fail(ErrorCode::mismatch, "array {} is {} here, but {} on the root, rank {}", quote(name),
           describe(value), describe(sent.dtype, sent.shape), root);
    }
  }
}

}  // namespace

SyncReport broadcast_arrays(StoreState& store, std::string_view action,
                            std::span<const NamedArray> arrays, int root, Stream stream) {
  SyncReport report;
  store.run(fmt::format("{} from rank {}", action, root), [&](Call& call) {
    const Call::Subject subject(
        call, [&] { return arrays.empty() ? "" : name_arrays(arrays[0].name, arrays.size()); });
    report = store.publish(
        call, {.root = root,
               .write = [&](Draft& draft) { write_arrays(draft, arrays, stream); },
               .check = [&](const Version& next) { check_expectations(next, arrays, root); }});
  });
  return report;
}

}  // namespace repliq::detail
