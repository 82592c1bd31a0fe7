#include <algorithm>
#include <map>

#include <repliq/working_copy.hpp>

#include "api/access.hpp"
#include "api/context_state.hpp"
#include "api/newest.hpp"
#include "memory/array_copy.hpp"
#include "replication/shard_commit.hpp"
#include "replication/store_state.hpp"
#include "working/lent_broadcast.hpp"
#include "working/pending_pull.hpp"

namespace repliq {
namespace {

using detail::quote;
using detail::reject;
using detail::WorkingState;
using Buffers = std::vector<WorkingState::Buffer>;

std::shared_ptr<WorkingState> allocate_state(const std::shared_ptr<detail::LocalState>& local,
                                             Device device, const std::vector<ArrayInfo>& arrays) {
  Buffers buffers;
  std::vector<NamedArray> names;
  for (const ArrayInfo& array : arrays) {
    buffers.push_back({{array.name}, array.dtype, array.shape});
    names.push_back({array.name, {}});
  }
  return std::make_shared<WorkingState>(local, device, std::move(buffers), std::move(names));
}

void require_lendable(const NamedArray& lent, Device device) {
  const auto& [name, array] = lent;
  if (!array) reject("no value was given for array {}", quote(name));
  array.require_valid();
  if (!array.writable()) reject("cannot lend array {}: it is read-only", quote(name));
  if (array.device() != device) {
    reject("cannot lend array {}: it is on {}, and the working copy on {}", quote(name),
           to_string(array.device()), to_string(device));
  }
  const std::vector<detail::ByteLayout::Axis> axes = detail::byte_layout(array).axes;
  const auto [begin, end] = detail::bounds_of(array);
  const bool repeats = std::ranges::count(axes, 0, &detail::ByteLayout::Axis::stride) > 0 ||
                       static_cast<std::size_t>(end - begin) < array.bytes();
  if (array.bytes() > 0 && repeats)
    reject("cannot lend array {}: its strides repeat elements", quote(name));
}

using Placement = std::shared_ptr<const WorkingState::Placement>;

/// `placements` has one for each array if they are shards.
Buffers tie_together(const std::vector<NamedArray>& lent,
                     const std::vector<Placement>& placements) {
  Buffers buffers;
  std::multimap<const void*, std::size_t> by_address;
  for (std::size_t index = 0; const auto& [name, array] : lent) {
    const Placement place = placements.empty() ? nullptr : placements[index++];
    const auto [first, last] = by_address.equal_range(array.data());
    const auto twin = std::find_if(first, last, [&, &array = array](const auto& entry) {
      const WorkingState::Buffer& other = buffers[entry.second];
      return detail::are_tied(other.array, array) &&
             (!place ||
              (place->whole == other.placement->whole && place->box == other.placement->box));
    });
    if (twin != last) {
      buffers[twin->second].names.push_back(name);
      continue;
    }
    if (array.bytes() > 0) by_address.emplace(array.data(), buffers.size());
    buffers.push_back({{name}, array.dtype(), array.shape(), 0, 0, array, place});
  }
  return buffers;
}

std::shared_ptr<WorkingState> borrow_state(const Context& context,
                                           const std::vector<NamedArray>& lent,
                                           const std::vector<Placement>& placements = {}) {
  const Device device = lent.empty() ? context.current_device() : lent.front().value.device();
  for (const NamedArray& array : lent) require_lendable(array, device);
  if (device.is_host() && !context.device(0).is_host()) {
    reject("cannot lend array {}: it is in host memory, and this rank's devices are GPUs",
           quote(lent.front().name));
  }
  return std::make_shared<WorkingState>(detail::Access::state(context)->local, device,
                                        tie_together(lent, placements),
                                        placements.empty() ? lent : std::vector<NamedArray>());
}

}  // namespace

WorkingCopy::WorkingCopy(std::shared_ptr<detail::ContextState> context,
                         std::shared_ptr<WorkingState> state)
    : context_(std::move(context)), state_(std::move(state)) {}

WorkingCopy::WorkingCopy(const Context& context, Device device,
                         const std::vector<ArrayInfo>& arrays)
    : context_(detail::Access::state(context)),
      state_(allocate_state(context_->local, device, arrays)) {}

WorkingCopy::WorkingCopy(const Context& context, const std::vector<NamedArray>& lent)
    : context_(detail::Access::state(context)), state_(borrow_state(context, lent)) {}

WorkingCopy WorkingCopy::of_shards(const Context& context, const std::vector<Shard>& lent) {
  std::vector<NamedArray> arrays;
  std::vector<Placement> placements;
  for (const auto& [name, value, whole, start] : lent) {
    arrays.push_back({name, value});
    placements.push_back(std::make_shared<WorkingState::Placement>(
        WorkingState::Placement{whole, {start, value.shape()}}));
    if (value) detail::require_fit(name, placements.back()->box, whole);
  }
  WorkingCopy copy(detail::Access::state(context), borrow_state(context, arrays, placements));
  copy.state_->is_sharded = true;
  return copy;
}

WorkingCopy WorkingCopy::zeros_like() const {
  Buffers buffers;
  for (const auto& buffer : state_->buffers)
    buffers.push_back({buffer.names, buffer.dtype, buffer.shape, 0, 0, {}, buffer.placement});
  WorkingCopy copy(context_, std::make_shared<WorkingState>(
                                 state_->local, device(), std::move(buffers),
                                 is_sharded() ? std::vector<NamedArray>() : arrays()));
  copy.state_->is_sharded = is_sharded();
  return copy;
}

bool WorkingCopy::is_sharded() const noexcept { return state_->is_sharded; }

Device WorkingCopy::device() const noexcept { return state_->device; }

const std::vector<NamedArray>& WorkingCopy::arrays() const noexcept { return state_->arrays; }

const Array& WorkingCopy::operator[](std::string_view name) const {
  return state_->buffers[state_->buffer_of(name)].array;
}

bool WorkingCopy::valid() const noexcept { return *state_->valid; }

void WorkingCopy::zero(Stream stream) { state_->zero(stream); }

void WorkingCopy::forget_origins() noexcept { state_->forget_origins(); }

std::uint64_t WorkingCopy::pull(const Store& store, Stream stream, const PullOptions& options) {
  store.require_live_writer();
  return detail::with_newest(store,
                             [&](const Snapshot& pinned) { return pull(pinned, stream, options); });
}

std::uint64_t WorkingCopy::pull(const Snapshot& snapshot, Stream stream,
                                const PullOptions& options) {
  const detail::TraceScope traced(state_->local->trace(), detail::Trace::Kind::local, "pull");
  return stage(snapshot, options).apply(stream);
}

StagedPull WorkingCopy::stage(const Snapshot& snapshot, const PullOptions& options) {
  const auto& replicator = detail::Access::replicator(snapshot);
  state_->require_context(*replicator->local);
  return StagedPull(std::make_shared<detail::PendingPull>(
      state_, replicator, detail::Access::version(snapshot), options));
}

std::uint64_t WorkingCopy::commit(Store& store, Stream stream, const CommitOptions& options) const {
  if (!is_sharded()) {
    Transaction change = store.begin();
    change.set(*this, stream, options);
    return change.commit();
  }
  detail::StoreState& target = detail::Access::state(store);
  const std::uint64_t version = commit_shards(target, state_->shards(), stream, options, [&] {
    state_->require_context(target.local());
    state_->require_idle();
    target.group().synchronize();
    state_->require_valid();
  });
  state_->forget_origins();
  ++state_->exchanges;
  return version;
}

SyncReport WorkingCopy::broadcast(Store& store, int root, Stream stream) {
  return broadcast_working_copy(detail::Access::state(store), state_, root, stream);
}

StagedPull::StagedPull(std::shared_ptr<detail::PendingPull> pending)
    : pending_(std::move(pending)) {}

bool StagedPull::done() const { return !pending_ || pending_->done(); }

void StagedPull::wait() {
  if (pending_) pending_->wait();
}

std::uint64_t StagedPull::apply(Stream stream) {
  if (!pending_) reject("this pull has been applied; stage a new one");
  const std::uint64_t version = pending_->apply(stream);
  pending_ = nullptr;
  return version;
}

WorkingCopy Store::checkout(Device device) const {
  return detail::with_newest(*this, [&](const Snapshot& pinned) {
    WorkingCopy copy(context_, allocate_state(context_->local, device, pinned.list()));
    const detail::Queue queue = state_->local().backend().queue(device, detail::Lane::upload);
    copy.pull(pinned, queue.stream);
    wait(state_->local().backend().record(queue));
    return copy;
  });
}

void Transaction::set(const WorkingCopy& copy, Stream stream, const CommitOptions& options) {
  detail::Draft& changes = draft();
  WorkingState::of(copy)->require_context(store_->local());
  WorkingState::of(copy)->write_to(changes, stream, options);
}

}  // namespace repliq
