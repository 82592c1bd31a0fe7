#include "device/backend.hpp"

#include "core/backoff.hpp"
#include "core/fail.hpp"

namespace repliq::detail {
namespace {

struct Choice {
  const Backend* backend;
  std::size_t index;
  Choice* earlier;
};

/// A plain pointer has no destructor, so static and thread-local objects can use it in theirs.
thread_local Choice* last_choice = nullptr;

}  // namespace

void Backend::reject_foreign(Device device) const {
  reject("{} is not a device of this context, which has {} of kind {}", to_string(device),
         devices_.size(), is_host() ? "host" : "cuda");
}

const Device& Backend::chosen_device() const noexcept {
  for (const Choice* choice = last_choice; choice != nullptr; choice = choice->earlier) {
    if (choice->backend == this) return devices_[choice->index];
  }
  return devices_.front();
}

void Backend::push_current_device(std::size_t index) const {
  last_choice = new Choice{this, index, last_choice};
}

void Backend::pop_current_device() const noexcept {
  for (Choice** link = &last_choice; *link != nullptr; link = &(*link)->earlier) {
    if ((*link)->backend == this) return delete std::exchange(*link, (*link)->earlier);
  }
}

void Backend::refuse_capture(Queue queue) {
  if (!capturing(queue)) return;
  reject(
      "a stream of {} is being captured into a CUDA graph, whose replays repliq cannot follow; "
      "make this call before the capture",
      to_string(queue.device));
}

HeapPiece Backend::piece_at(Device device, const std::byte* /*address*/) {
  fail(ErrorCode::device, "{} has no heap to export", to_string(device));
}

Descriptor Backend::export_piece(Device device, const HeapPiece& /*piece*/) {
  fail(ErrorCode::device, "{} has no heap to export", to_string(device));
}

std::shared_ptr<std::byte> Backend::import_pieces(Device device,
                                                  std::span<const std::uint64_t> /*sizes*/,
                                                  FunctionRef<Descriptor()> /*next_piece*/) {
  fail(ErrorCode::device, "{} cannot map a GPU's heap", to_string(device));
}

Event record_or_never(Backend& backend, Queue queue) noexcept {
  try {
    return backend.record(queue);
  } catch (const std::exception&) {
    return never();
  }
}

void let_gpus_settle(Backend& backend, Clock::duration patience) noexcept try {
  try {
    throw;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::timeout || error.code() == ErrorCode::interrupted)
      patience = std::chrono::seconds(1);
  } catch (...) {
    // Any other failure says nothing about the GPUs.
  }
  const Clock::time_point start = Clock::now();
  for (const Device device : backend.devices()) {
    for (const Lane lane : {Lane::flatten, Lane::collective, Lane::unflatten}) {
      while (!backend.idle(backend.queue(device, lane)) && Clock::now() - start < patience)
        back_off(Clock::now() - start);
    }
  }
} catch (const std::exception&) {
  // A GPU that has faulted runs nothing more.
}

}  // namespace repliq::detail
