#include "working/state.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <unistd.h>

#include "core/array_access.hpp"
#include "memory/array_copy.hpp"
#include "model/cast.hpp"
#include "model/draft.hpp"
#include "model/intake.hpp"
#include "working/arithmetic.hpp"
#include "working/buckets.hpp"

namespace repliq::detail {

WorkingState::WorkingState(std::shared_ptr<LocalState> owner, Device place,
                           std::vector<Buffer> parts, std::vector<NamedArray> named)
    : local(std::move(owner)), device(place), buffers(std::move(parts)), arrays(std::move(named)) {
  local->backend().index_of(device);
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    for (const std::string& name : buffers[index].names) {
      if (!index_.emplace(name, index).second && !buffers[index].placement)
        reject("a working copy cannot have two arrays named {}", quote(name));
    }
  }
  const std::size_t bytes = lay_out();
  if (!buffers.empty() && !buffers.front().array) allocate(bytes);
  for (Buffer& buffer : buffers) {
    ArrayAccess::set_of_working_copy(buffer.array);
    memory_->push_back(buffer.array);
  }
  for (auto& [name, value] : arrays) value = buffers[buffer_of(name)].array;
  for (Shard& shard : shards()) arrays.push_back({std::move(shard.name), std::move(shard.value)});
  if (flat() == nullptr) overlaps = find_overlaps(*memory_);
  for (const Overlap& overlap : overlaps) share_out(overlap);

  MessageWriter whole;
  for (const Buffer& buffer : buffers) {
    has_integers_ |= arithmetic_of(buffer.dtype) == Arithmetic::integer && buffer.bytes > 0;
    if (arithmetic_of(buffer.dtype) == Arithmetic::none && buffer.bytes > 0 && obstacle_.empty()) {
      obstacle_ = fmt::format(
          "array {} is of dtype {}, which has no arithmetic; convert it, or leave it out of the "
          "working copy",
          quote(buffer.names.front()), to_string(buffer.dtype));
    }
    whole.put(buffer.names.size()).put_text(detail::describe(buffer.dtype, buffer.shape));
    whole.put_text(describe_place(buffer));
    for (const std::string& name : buffer.names) whole.put_text(name);
  }
  description_hash_ = std::hash<std::string>()(whole.take());
}

WorkingState::~WorkingState() = default;

void WorkingState::share_out(const Overlap& overlap) {
  const Buffer& first = buffers[overlap.members.front()];
  const auto object_to = [&](const Buffer& buffer, std::string_view reason) {
    const Buffer& other = &buffer == &first ? buffers[overlap.members[1]] : first;
    obstacle_ = fmt::format("arrays {} and {} overlap, {}", quote(other.names.front()),
                            quote(buffer.names.front()), reason);
  };
  // The dense arrays make up stretches without gaps. A strided one must lie within one of those.
  std::map<const std::byte*, const std::byte*> stretches;
  for (const std::size_t index : overlap.members) {
    Buffer& buffer = buffers[index];
    buffer.overlap = &overlap - overlaps.data();
    const auto [begin, end] = bounds_of(buffer.array);
    if (buffer.dtype != first.dtype ||
        (begin - overlap.extent.data()) % element_bytes(buffer.dtype) != 0)
      object_to(buffer, "and read the same bytes as different elements");
    if (!is_dense(buffer.array)) continue;
    if (stretches.empty() || stretches.rbegin()->second < begin) stretches[begin] = begin;
    const std::byte*& covered = stretches.rbegin()->second;
    if (end > covered)
      buffer.share = {const_cast<std::byte*>(std::exchange(covered, end)),
                      const_cast<std::byte*>(end)};
  }
  for (const std::size_t index : overlap.members) {
    const auto [begin, end] = bounds_of(buffers[index].array);
    const auto above = stretches.upper_bound(begin);
    if (above == stretches.begin() || std::prev(above)->second < end)
      object_to(buffers[index], "and have gaps; lend the array that they are views of too");
  }
}

/// Replicas must overlap alike, as a reduction takes their shares in the order of their addresses.
std::string WorkingState::describe_place(const Buffer& buffer) const {
  std::string text;
  if (buffer.placement)
    text = fmt::format(", box {} of {}", to_string(buffer.placement->box),
                       to_string(buffer.placement->whole));
  if (!buffer.overlap) return text;
  return fmt::format("{}, a view at byte {} with strides {}", text,
                     bytes_of(buffer.array) - overlaps[*buffer.overlap].extent.data(),
                     to_string(buffer.array.strides()));
}

std::size_t WorkingState::lay_out() {
  std::map<DType, std::vector<Buffer*>> by_dtype;
  for (Buffer& buffer : buffers) by_dtype[buffer.dtype].push_back(&buffer);
  std::size_t end = 0;
  for (const auto& [dtype, members] : by_dtype) {
    end = round_up(end, block_alignment);
    for (Buffer* buffer : members) {
      buffer->bytes = byte_size(dtype, buffer->shape);
      buffer->offset = round_up(end, alignment_for(buffer->bytes));
      constexpr std::size_t largest_layout = std::size_t{1} << 60;
      if (buffer->bytes > largest_layout - buffer->offset)
        reject("array {} makes the working copy too large", quote(buffer->names.front()));
      end = buffer->offset + buffer->bytes;
    }
  }
  return round_up(end, block_alignment);
}

void WorkingState::allocate(std::size_t bytes) {
  Pools& pools = *local->pools;
  Backend& backend = pools.backend();
  // In an arena it has whole pages, so that it can be withdrawn.
  const bool shared = device.is_host() && pools.arena() != nullptr && !local->is_forked();
  const std::size_t page = shared ? sysconf(_SC_PAGESIZE) : 1;
  bytes = round_up(bytes, page);
  Block block = (shared ? pools.host_replicas() : pools.on(device)).allocate(bytes + page - 1);
  const auto address = reinterpret_cast<std::uintptr_t>(block.data());
  flat_ = block.bytes().subspan(round_up(address, page) - address, bytes);
  std::shared_ptr<Storage> storage;
  if (shared) {
    storage = in_arena_ = std::make_shared<ArenaStorage>(local->pools, std::move(block), flat_);
  } else {
    storage = lease_to_queue(std::make_shared<BlockStorage>(std::move(block)),
                             pools.shared_backend(), {device});
  }
  for (Buffer& buffer : buffers) {
    buffer.array = ArrayAccess::make(storage, flat_.subspan(buffer.offset, buffer.bytes),
                                     buffer.dtype, buffer.shape, device, true);
  }
  const Queue queue = backend.queue(device, Lane::upload);
  zero(queue.stream);
  wait(backend.record(queue));
}

std::size_t WorkingState::buffer_of(std::string_view name) const {
  const auto found = index_.find(name);
  if (found == index_.end())
    fail(ErrorCode::not_found, "there is no array {} in the working copy", quote(name));
  return found->second;
}

std::vector<std::string> WorkingState::describe() const {
  std::vector<std::string> texts;
  for (const Buffer& buffer : buffers) {
    std::vector<std::string> names;
    std::ranges::transform(buffer.names, std::back_inserter(names), quote);
    texts.push_back(fmt::format("{} as {}{}", fmt::join(names, " tied to "),
                                detail::describe(buffer.dtype, buffer.shape),
                                describe_place(buffer)));
  }
  return texts;
}

void WorkingState::require_valid() const {
  if (!*valid) {
    reject("the working copy on {} is invalid, as a call failed while writing it; pull or zero it",
           to_string(device));
  }
  require_arrays();
}

void WorkingState::require_arrays() const {
  for (const Buffer& buffer : buffers) buffer.array.require_valid();
}

void WorkingState::require_context(const LocalState& other) const {
  if (local.get() != &other)
    reject("the working copy belongs to another context than the store; a follower has its own");
}

void WorkingState::require_idle() const {
  if (busy > 0)
    reject("cannot use the working copy before the wait for its reduction or multicast");
}

void WorkingState::require_arithmetic() const {
  if (!obstacle_.empty()) reject("cannot average or sum the working copy: {}", obstacle_);
}

void WorkingState::invalidate() noexcept {
  *valid = false;
  forget_origins();
}

void WorkingState::forget_origins() noexcept {
  for (Buffer& buffer : buffers) buffer.holds.reset();
  ++times_forgotten_;
}

void WorkingState::zero(Stream stream) {
  Backend& backend = local->backend();
  const Queue queue{device, stream};
  require_idle();
  backend.refuse_capture(queue);
  for (const Buffer& buffer : buffers) buffer.array.require_valid();
  const auto fill = [&](const Array& owner, void* start, const ByteLayout& layout,
                        std::size_t bytes) {
    if (bytes == 0) return;
    follow_home(backend, owner, queue);
    backend.fill(static_cast<std::byte*>(start), layout, bytes, 0, queue);
    note_use(backend, owner, queue);
  };
  invalidate();
  if (flat() != nullptr) {
    fill(buffers.front().array, flat(), {flat_.size(), {}}, flat_.size());
  } else {
    for (const Buffer& buffer : buffers)
      fill(buffer.array, buffer.array.mutable_data(), byte_layout(buffer.array), buffer.bytes);
  }
  *valid = true;
}

std::vector<Shard> WorkingState::shards() const {
  std::vector<Shard> all;
  for (const Buffer& buffer : buffers) {
    if (!buffer.placement) break;
    for (const std::string& name : buffer.names)
      all.push_back({name, buffer.array, buffer.placement->whole, buffer.placement->box.start});
  }
  return all;
}

void WorkingState::require_whole(std::string_view action) const {
  if (is_sharded)
    reject("cannot {} a sharded working copy; every rank must call its `commit`", action);
}

void WorkingState::write_to(Draft& draft, Stream stream, const CommitOptions& options) {
  require_whole("give a transaction");
  require_idle();
  require_valid();
  require_castable(options);
  require_kept_arrays(options, index_, &decltype(index_)::value_type::first);
  // No change is listed until all are copied, so that a failure leaves the draft as it was.
  std::vector<const Revision*> revisions;
  revisions.reserve(buffers.size());
  std::size_t bytes = 0;
  for (const Buffer& buffer : buffers) bytes += buffer.bytes;
  taking_host_memory(bytes, [&] {
    Intake intake(draft.packer(), stream);
    for (const Buffer& buffer : buffers) {
      revisions.push_back(&intake.cast_in(buffer.names.front(), buffer.array,
                                          stored_dtype(options, buffer.names, buffer.dtype)));
    }
    intake.finish();
  });
  for (std::size_t index = 0; index < buffers.size(); ++index) {
    const Revision& first = *revisions[index];
    draft.set(first);
    for (const std::string& name : std::span(buffers[index].names).subspan(1))
      draft.set_tied(name, first);
  }
  for (const auto& [key, value] : options.metadata) draft.set_metadata(key, value);
  draft.when_committed(
      [weak = weak_from_this(), revisions, then = std::pair(exchanges, times_forgotten_)] {
        const std::shared_ptr<WorkingState> self = weak.lock();
        if (!self) return;
        // After a pull or a zero in the meantime, the arrays no longer hold what was copied here.
        if (then != std::pair(self->exchanges++, self->times_forgotten_)) return;
        for (std::size_t index = 0; index < revisions.size(); ++index) {
          Buffer& buffer = self->buffers[index];
          // A value that was cast is not what the array holds.
          buffer.holds = revisions[index]->dtype == buffer.dtype
                             ? std::optional(id_of(*revisions[index]))
                             : std::nullopt;
        }
      });
}

void WorkingState::hold_until(const Event& event) const noexcept {
  for (const Buffer& buffer : buffers) {
    if (const auto& storage = ArrayAccess::storage(buffer.array)) storage->hold_until(event);
    if (flat() != nullptr) return;  // All have that storage.
  }
}

Buckets& WorkingState::buckets(std::size_t bucket_bytes, BucketKind kind) {
  std::shared_ptr<Buckets>& made = buckets_[{bucket_bytes, kind}];
  if (!made) made = std::make_shared<Buckets>(*this, bucket_bytes, kind);
  return *made;
}

void WorkingState::lend_to(Call& call) const {
  call.keep(memory_);
  call.keep(scratch);
  for (const auto& [size, made] : buckets_) call.keep(made);
}

void WorkingState::withdraw(Group& group) {
  scratch = std::make_shared<Block>();
  if (!in_arena_ || flat_.empty() || in_arena_->is_withdrawn()) return;
  in_arena_->withdraw();
  // Once the context has closed, this may run beside a thread that still uses the copy.
  const auto restore = [storage = in_arena_, is_valid = valid, owner = local](const void*) {
    if (!owner->has_closed) storage->restore(*is_valid);
  };
  group.abandon({flat_.data(), restore});
}

}  // namespace repliq::detail
