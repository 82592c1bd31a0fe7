#include <array>
#include <atomic>
#include <utility>

#include <repliq/device_local_array.hpp>

#include "core/fail.hpp"
#include "replication/broadcast.hpp"
#include "replication/store_state.hpp"

namespace repliq {
namespace {

/// What one thread last found through each handle. While the version stays the same, a read needs
/// neither the name nor a lock. It keeps no array alive.
class RecentReads {
 public:
  struct Read {
    std::uint64_t handle = 0;
    std::uint64_t version = 0;
    const detail::Revision* revision = nullptr;
    std::weak_ptr<detail::Pack> keeper{};
  };

  /// Null once the thread's destructors have begun to run.
  static Read* for_handle(std::uint64_t handle) {
    if (mine == nullptr && !ended) {
      thread_local const std::unique_ptr<RecentReads> owner(mine = new RecentReads);
    }
    return mine != nullptr ? &mine->reads_[handle % mine->reads_.size()] : nullptr;
  }
  ~RecentReads() {
    mine = nullptr;
    ended = true;
  }

 private:
  static inline thread_local RecentReads* mine = nullptr;
  static inline thread_local bool ended = false;

  std::array<Read, 1024> reads_;
};

std::atomic<std::uint64_t> handles_made = 0;

}  // namespace

DeviceLocalArray::DeviceLocalArray(Context& context, std::string_view name,
                                   const StoreOptions& options)
    : DeviceLocalArray(Store(context, name, options), name) {}

DeviceLocalArray::DeviceLocalArray(Store store, std::string_view name)
    : store_(std::move(store)), name_(name), handle_(++handles_made) {}

[[gnu::flatten]] Array DeviceLocalArray::get() const {
  return read(store_.state_->local().current_device(), nullptr);
}

[[gnu::flatten]] Array DeviceLocalArray::read(const Device& device, const Stream* stream) const {
  const detail::StoreState& state = *store_.state_;
  RecentReads::Read* recent = RecentReads::for_handle(handle_);
  if (recent == nullptr) return store_.read(name_, device, stream);
  if (recent->handle != handle_ || recent->version != state.head().number()) {
    *recent = state.head().read([&](const detail::VersionRef& version) {
      const auto [revision, keeper] = version->arrays.find_with_keeper(name_);
      return RecentReads::Read{
          handle_, version->number(), revision,
          keeper != nullptr ? std::weak_ptr(*keeper) : std::weak_ptr<detail::Pack>()};
    });
  }
  detail::Keeper keeper = recent->keeper.lock();
  if (!keeper || !keeper->replicas[state.local().replica_of(device)].filled) {
    return store_.read(name_, device, stream);
  }
  return read_revision(*state.local().pools, *recent->revision, std::move(keeper), device, stream);
}

SyncReport DeviceLocalArray::broadcast(const Array& value, int root, Stream stream) {
  const NamedArray array{name_, value};
  return broadcast_arrays(*store_.state_, "broadcast of " + detail::quote(name_), {&array, 1}, root,
                          stream);
}

}  // namespace repliq
