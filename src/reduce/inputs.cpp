#include "reduce/inputs.hpp"

#include <algorithm>

namespace repliq::detail {

void ReductionInputs::assemble(std::span<const Contribution> contributions) {
  members_.resize(contributions.size());
  for (Member* member = members_.data(); const auto& [copy, weight, stream] : contributions) {
    member->copy = WorkingState::of(copy);
    member->weight = weight;
    member++->stream = stream;
  }
  std::ranges::sort(members_, {}, [](const Member& member) { return member.copy->device.index(); });
}

void ReductionInputs::release() noexcept {
  for (Member& member : members_) {
    member.copy = nullptr;
    member.after_all = nullptr;
    member.all_ready = false;
    member.marked_names.clear();
    member.marked.clear();
    member.after.clear();
    member.marked_in_next = 0;
  }
  early_buckets_ = {};
  abandoned_ = false;
}

void ReductionInputs::check(bool is_read) const {
  for (const Member& member : members_) member.copy->require_context(local_);
  for (const Device device : local_.backend().devices()) {
    const auto count = std::ranges::count(members_, device,
                                          [](const Member& member) { return member.copy->device; });
    if (count != 1)
      reject("each device needs one working copy, and {} has {}", to_string(device), count);
  }
  for (const Member& member : members_)
    is_read ? member.copy->require_valid() : member.copy->require_arrays();
}

void ReductionInputs::report_difference(Call& call, std::uint64_t model) const {
  MessageWriter writer;
  for (const std::string& text : members_.front().copy->describe()) writer.put_text(text);
  const Message description = call.broadcast(writer.take(), 0);
  call.attempt([&] {
    for (const Member& member : members_) {
      if (member.copy->description_hash() == model) continue;
      const std::vector<std::string> own = member.copy->describe();
      MessageReader reader(description);
      std::size_t at = 0;
      std::string_view theirs;
      for (;; ++at) {
        theirs = reader.done() ? "nothing" : reader.get_text();
        if (at == own.size() || own[at] != theirs) break;
      }
      fail(ErrorCode::mismatch,
           "working copies differ at array {}: device {} has {}, and device 0 of rank 0 has {}", at,
           member.copy->device.index(), at < own.size() ? own[at] : "nothing", theirs);
    }
  });
  call.agree();
}

std::string ReductionInputs::name_arrays_in(const Bucket& bucket) const {
  return name_arrays(members_.front().copy->buffers[bucket.buffers.front()].names.front(),
                     bucket.buffers.size());
}

void ReductionInputs::start_on_marks(std::span<const Bucket> buckets) {
  const std::lock_guard lock(mutex_);
  early_buckets_ = buckets;
  for (Member& member : members_) {
    member.after.reserve(buckets.size());
    advance(member);
  }
}

void ReductionInputs::advance(Member& member) const {
  if (member.all_ready || member.marked.empty()) return;
  std::size_t ready = member.after.size();
  std::size_t at = member.marked_in_next;
  for (; ready < early_buckets_.size(); ++ready, at = 0) {
    const std::vector<std::size_t>& buffers = early_buckets_[ready].buffers;
    while (at < buffers.size() && member.marked[buffers[at]]) ++at;
    if (at < buffers.size()) break;
  }
  if (ready > member.after.size()) {
    const Queue queue = for_any_thread({member.copy->device, member.stream});
    member.after.resize(ready, local_.backend().record(queue));
  }
  member.marked_in_next = at;
}

void ReductionInputs::mark_ready(std::string_view name, std::optional<Device> device) {
  if (device) local_.backend().index_of(*device);
  for (Member& member : members_) {
    if (device && member.copy->device != *device) continue;
    const std::size_t buffer = member.copy->buffer_of(name);
    const std::lock_guard lock(mutex_);
    member.marked.resize(member.copy->buffers.size());
    if (member.marked[buffer]) continue;
    if (const std::vector<std::string>& names = member.copy->buffers[buffer].names;
        names.size() > 1) {
      const auto is_marked = [&](const std::string& each) {
        return std::ranges::count(member.marked_names, &each) > 0;
      };
      member.marked_names.push_back(&*std::ranges::find(names, name));
      if (!std::ranges::all_of(names, is_marked)) continue;
    }
    member.marked[buffer] = true;
    advance(member);
  }
}

void ReductionInputs::mark_all_ready() {
  for (Member& member : members_) {
    Event event = local_.backend().record({member.copy->device, member.stream});
    const std::lock_guard lock(mutex_);
    member.after_all = std::move(event);
    member.all_ready = true;
  }
}

void ReductionInputs::abandon() noexcept {
  for (Member& member : members_) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(member.all_ready, true)) continue;
    const Event event = record_or_never(local_.backend(), {member.copy->device, member.stream});
    member.after_all = event == never() ? nullptr : event;
    abandoned_ = true;
  }
}

bool ReductionInputs::abandoned() const {
  const std::lock_guard lock(mutex_);
  return abandoned_;
}

bool ReductionInputs::is_ready(const Bucket& bucket) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(members_, [&](const Member& member) {
    return member.all_ready || bucket.position < member.after.size();
  });
}

const std::string* ReductionInputs::last_unready() const {
  const std::lock_guard lock(mutex_);
  for (const Member& member : members_) {
    for (std::size_t index = member.copy->buffers.size(); !member.all_ready && index-- > 0;) {
      if (member.marked.empty() || !member.marked[index])
        return &member.copy->buffers[index].names.front();
    }
  }
  return nullptr;
}

std::vector<Event> ReductionInputs::ends_of_work() const {
  const std::lock_guard lock(mutex_);
  std::vector<Event> ends;
  for (const Member& member : members_)
    ends.push_back(member.all_ready || member.after.empty() ? member.after_all
                                                            : member.after.back());
  return ends;
}

void ReductionInputs::follow(std::size_t index, const Bucket& bucket, Queue queue) const {
  Backend& backend = local_.backend();
  const std::lock_guard lock(mutex_);
  const Member& member = members_[index];
  const bool is_early = bucket.position < member.after.size();
  backend.order_after(queue, is_early ? member.after[bucket.position] : member.after_all);
}

}  // namespace repliq::detail
