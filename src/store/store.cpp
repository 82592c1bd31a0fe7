#include <repliq/device_local_array.hpp>
#include <repliq/store.hpp>

#include "store/access.hpp"
#include "store/broadcast.hpp"
#include "store/store_state.hpp"
#include "store/verify.hpp"

namespace repliq {

using detail::Call;

Store::Store(Context& context, std::string_view name, const StoreOptions& options)
    : state_(
          std::make_shared<detail::StoreState>(detail::Access::runtime(context), name, options)) {}

const std::string& Store::name() const noexcept { return state_->name(); }

int Store::writer() const noexcept { return state_->writer(); }

Snapshot Store::snapshot() const { return {state_->runtime(), state_->head()}; }

Array Store::get(std::string_view name) const {
  const detail::Runtime& runtime = *state_->runtime();
  return read_revision(*runtime.pools, state_->head()->at(name), runtime.current_device(), nullptr);
}

Array Store::get(std::string_view name, Device device) const {
  return read_revision(*state_->runtime()->pools, state_->head()->at(name), device, nullptr);
}

Array Store::get(std::string_view name, Device device, Stream stream) const {
  return read_revision(*state_->runtime()->pools, state_->head()->at(name), device, &stream);
}

DeviceLocalArray Store::array(std::string_view name) const { return {*this, name}; }

Transaction Store::begin() { return Transaction(state_); }

std::uint64_t Store::set(std::string_view name, const Array& value, Stream stream) {
  Transaction change = begin();
  change.set(name, value, stream);
  return change.commit();
}

std::uint64_t Store::erase(std::string_view name) {
  Transaction change = begin();
  change.erase(name);
  return change.commit();
}

std::uint64_t Store::rename(std::string_view from, std::string_view to) {
  Transaction change = begin();
  change.rename(from, to);
  return change.commit();
}

SyncReport Store::sync() {
  SyncReport report;
  state_->run("sync", [&](Call& call) { report = state_->sync(call); });
  return report;
}

SyncReport Store::broadcast(const std::vector<NamedArray>& arrays, int root, Stream stream) {
  return broadcast_arrays(*state_, "broadcast", arrays, root, stream);
}

void Store::hand_over(int rank) {
  state_->run(fmt::format("hand_over to rank {}", rank),
              [&](Call& call) { state_->hand_over(call, rank); });
}

VerifyReport Store::verify() {
  VerifyReport report;
  state_->run("verify", [&](Call& call) {
    state_->sync(call);
    report = verify_replicas(call, *state_->runtime(), *state_->head(), writer());
  });
  return report;
}

}  // namespace repliq
