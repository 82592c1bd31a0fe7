#include <algorithm>
#include <set>

#include <fmt/format.h>

#include <repliq/device_local_array.hpp>
#include <repliq/store.hpp>

#include "api/access.hpp"
#include "api/context_state.hpp"
#include "api/newest.hpp"
#include "replication/broadcast.hpp"
#include "replication/residency.hpp"
#include "replication/shard_commit.hpp"
#include "replication/store_state.hpp"
#include "replication/verify.hpp"

namespace repliq {

using detail::Call;

namespace {

/// The same for any order, and different for any other names.
std::string summarize(const std::vector<std::string>& names) {
  constexpr std::size_t most_shown = 4;
  const std::set<std::string_view> sorted(names.begin(), names.end());
  std::vector<std::string> quoted;
  std::ranges::transform(sorted, std::back_inserter(quoted), detail::quote);
  if (sorted.size() > most_shown) {
    quoted.resize(most_shown);
    quoted.push_back(
        fmt::format("and {} more (hash {:x})", sorted.size() - most_shown,
                    std::hash<std::string>()(fmt::format("{}", fmt::join(sorted, "\n")))));
  }
  return fmt::format("[{}]", fmt::join(quoted, ", "));
}

}  // namespace

Store::Store(Context& context, std::string_view name, const StoreOptions& options)
    : context_(detail::Access::state(context)),
      state_(std::make_shared<detail::StoreState>(context_->replicator, name, options)) {
  context_->add_store(state_);
}

Store::Store(std::shared_ptr<detail::ContextState> context,
             std::shared_ptr<detail::StoreState> state)
    : context_(std::move(context)), state_(std::move(state)) {}

const std::string& Store::name() const noexcept { return state_->name(); }

int Store::writer() const noexcept { return state_->writer(); }

Sync Store::mode() const noexcept { return state_->options().mode; }

Snapshot Store::snapshot() const { return {state_->replicator(), state_->pin_head()}; }

std::uint64_t Store::version() const {
  state_->ask_after_writer();
  return state_->head().number();
}

bool Store::wait_for(std::uint64_t version, std::chrono::milliseconds timeout) const {
  using namespace std::chrono_literals;
  const detail::Group& group = state_->group();
  if (this->version() >= version) return true;
  group.refuse_if_forked("the wait for a version");
  // In slices, since no version will come once the context has failed.
  for (auto left = timeout; !state_->head().wait_for(version, std::clamp(left, 0ms, 100ms));) {
    state_->ask_after_writer();
    group.require_sound();
    group.require_open("the wait for a version");
    group.stop_if_interrupted("the wait for a version");
    if (left <= 100ms) return false;
    left -= 100ms;
  }
  return true;
}

void Store::require_live_writer() const {
  if (state_->ask_after_writer()) state_->group().require_sound();
}

Array Store::get(std::string_view name) const {
  return read(name, state_->local().current_device(), nullptr);
}

Array Store::get(std::string_view name, Device device) const { return read(name, device, nullptr); }

Array Store::get(std::string_view name, Device device, Stream stream) const {
  return read(name, device, &stream);
}

Array Store::read(std::string_view name, const Device& device, const Stream* stream) const {
  const detail::LocalState& local = state_->local();
  const std::size_t replica = local.replica_of(device);
  // A resident array needs no pin on its version.
  detail::Keeper keeper;
  const detail::Revision* resident = state_->head().read([&](const detail::VersionRef& version) {
    const auto [revision, found] = version->arrays.find_with_keeper(name);
    if (revision != nullptr && revision->pack->replicas[replica].filled) keeper = *found;
    return revision;
  });
  if (!keeper) {
    return detail::with_newest(
        *this, [&](const Snapshot& pinned) { return pinned.read(name, device, stream); });
  }
  return read_revision(*local.pools, *resident, std::move(keeper), device, stream);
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
  state_->sync_with_server();
  SyncReport report;
  state_->run("sync", [&](Call& call) { report = state_->sync(call).report; });
  return report;
}

SyncReport Store::sync(const std::vector<std::string>& names) {
  state_->sync_with_server();
  detail::StoreState::Synced synced;
  state_->run(
      "sync of " + summarize(names), [&](Call& call) { synced = state_->sync(call); },
      [&](Call& call) {
        detail::Revisions wanted;
        call.attempt([&] { wanted = revisions_of(*synced.version, names); });
        SyncReport moved =
            make_resident_everywhere(*state_->replicator(), call, synced.version, wanted);
        if (mode() == Sync::lazy) synced.report = std::move(moved);
      });
  return synced.report;
}

SyncReport Store::broadcast(const std::vector<NamedArray>& arrays, int root, Stream stream) {
  return broadcast_arrays(*state_, "broadcast", arrays, root, stream);
}

std::uint64_t Store::commit_shards(const std::vector<Shard>& shards, Stream stream,
                                   const CommitOptions& options) {
  return detail::commit_shards(*state_, shards, stream, options, [] {});
}

void Store::hand_over(int rank) {
  state_->run(fmt::format("hand_over to rank {}", rank),
              [&](Call& call) { state_->hand_over(call, rank); });
}

VerifyReport Store::verify() { return compare(false); }

VerifyReport Store::repair() { return compare(true); }

void Store::refuse(std::string_view call, std::string_view cause) {
  state_->run(call, [&](Call& refused) { refused.refuse(cause); });
}

VerifyReport Store::compare(bool repair) {
  VerifyReport report;
  state_->run(repair ? "repair" : "verify", [&](Call& call) {
    const detail::VersionRef version = state_->sync(call).version;
    report = verify_replicas(call, state_->local(), *version,
                             mode() == Sync::lazy ? std::nullopt : std::optional(writer()), repair);
  });
  return report;
}

}  // namespace repliq
