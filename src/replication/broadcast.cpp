#include "replication/broadcast.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "model/intake.hpp"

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
  const LocalState& local = draft.packer().local();
  const int device = local.backend().is_host() ? 0 : local.current_device().index();
  Intake intake(draft.packer(), stream);
  // By address, to find tied names. Small arrays cost less to send twice than to look up.
  std::unordered_map<const void*, std::pair<const Array*, const Revision*>> large;
  for (const auto& [name, value] : arrays) {
    const bool usable = value && value.valid();
    auto* const twin =
        usable && value.bytes() >= small_array_bytes ? &large[value.data()] : nullptr;
    if (twin != nullptr && twin->first != nullptr && are_tied(*twin->first, value)) {
      draft.set_tied(name, *twin->second);
      continue;
    }
    // The caller waits for the whole call, so plain host memory can be read while it is being sent.
    const int home = ArrayAccess::is_of_working_copy(value) ? Pack::host_home : device;
    const Revision& revision =
        usable && value.device().is_host() && value.contiguous()
            ? draft.packer().reserve(
                  name, value.dtype(), value.shape(),
                  {home, &host_memory, reinterpret_cast<std::uintptr_t>(value.data())})
            : intake.copy_in(name, value);
    draft.set(revision);
    if (twin != nullptr) *twin = {&value, &revision};
  }
  intake.finish();
}

std::size_t bytes_for_host(std::span<const NamedArray> arrays) {
  std::size_t bytes = 0;
  for (const auto& [name, value] : arrays)
    bytes += ArrayAccess::is_of_working_copy(value) ? value.bytes() : 0;
  return bytes;
}

void check_expectations(const Version& next, std::span<const NamedArray> arrays, int root) {
  if (arrays.empty()) return;
  std::vector<const Revision*> sent_now = next.arrays.set_after(next.number() - 1);
  std::ranges::sort(sent_now);
  for (const auto& [name, value] : arrays) {
    const Revision* found = next.arrays.find(name);
    if (!std::ranges::binary_search(sent_now, found)) {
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

Publication publication_of(std::span<const NamedArray> arrays, int root, Stream stream) {
  return {.root = root,
          .write =
              [=](Draft& draft) {
                taking_host_memory(bytes_for_host(arrays),
                                   [&] { write_arrays(draft, arrays, stream); });
              },
          .check = [=](const Version& next) { check_expectations(next, arrays, root); }};
}

SyncReport broadcast_arrays(StoreState& store, std::string_view action,
                            std::span<const NamedArray> arrays, int root, Stream stream) {
  SyncReport report;
  store.run(fmt::format("{} from rank {}", action, root), [&](Call& call) {
    const Call::Subject subject(
        call, [&] { return arrays.empty() ? "" : name_arrays(arrays[0].name, arrays.size()); });
    report = store.publish(call, publication_of(arrays, root, stream));
  });
  return report;
}

}  // namespace repliq::detail
