#include "sim/scheduler.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "sim/machine.hpp"

namespace sim {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

cudaStream_t Scheduler::create_stream(int gpu, bool blocking) {
  std::uintptr_t handle = 0x100;
  while (streams_by_handle_.contains(handle)) handle += 0x10;
  streams_by_handle_[handle] = &add_stream(gpu, blocking);
  return reinterpret_cast<cudaStream_t>(handle);  // NOLINT(performance-no-int-to-ptr)
}

void Scheduler::destroy_stream(cudaStream_t handle) {
  if (streams_by_handle_.erase(reinterpret_cast<std::uintptr_t>(handle)) == 0) {
    Machine::get().refuse(cudaErrorInvalidResourceHandle, "an unknown stream was destroyed");
  }
}

Stream& Scheduler::stream(cudaStream_t handle) {
  Stream& found = stream_even_if_capturing(handle);
  if (found.capturing) {
    Machine::get().refuse(cudaErrorStreamCaptureUnsupported,
                          "a stream was used during its capture");
  }
  return found;
}

Stream& Scheduler::stream_even_if_capturing(cudaStream_t handle) {
  if (handle == cudaStreamPerThread) {
    thread_local std::map<int, Stream*> own_streams;
    const int gpu = Machine::get().bind_current_gpu();
    if (!own_streams.contains(gpu)) own_streams[gpu] = &add_stream(gpu, true);
    return *own_streams[gpu];
  }
  if (handle == nullptr || handle == cudaStreamLegacy) {
    return default_stream(Machine::get().bind_current_gpu());
  }
  const auto found = streams_by_handle_.find(reinterpret_cast<std::uintptr_t>(handle));
  if (found == streams_by_handle_.end()) {
    Machine::get().refuse(cudaErrorInvalidResourceHandle, "a destroyed or unknown stream was used");
  }
  return *found->second;
}

cudaEvent_t Scheduler::create_event(int gpu) {
  events_.emplace(++events_made_, Event{gpu});
  return reinterpret_cast<cudaEvent_t>(events_made_);  // NOLINT(performance-no-int-to-ptr)
}

void Scheduler::destroy_event(cudaEvent_t handle) {
  event(handle);
  events_.erase(reinterpret_cast<std::uintptr_t>(handle));
}

Event& Scheduler::event(cudaEvent_t handle) {
  const auto found = events_.find(reinterpret_cast<std::uintptr_t>(handle));
  if (found == events_.end()) {
    Machine::get().refuse(cudaErrorInvalidResourceHandle, "a destroyed or unknown event was used");
  }
  return found->second;
}

const Point& Scheduler::tail(Stream& stream) {
  Stream& legacy = default_stream(stream.gpu);
  if (&stream == &legacy) {
    for (const Stream& other : streams_) {
      if (other.gpu == stream.gpu && other.blocking && &other != &stream)
        join(stream.tail, other.tail);
    }
  } else if (stream.blocking) {
    join(stream.tail, legacy.tail);
  }
  std::erase_if(stream.tail,
                [](const auto& entry) { return entry.second <= entry.first->observed; });
  return stream.tail;
}

void Scheduler::enqueue(Stream& stream, std::function<bool()> step) {
  const auto delay = std::chrono::microseconds(random_() % (stream.sloth.count() + 1));
  if (stream.queue.empty()) busy_.push_back(&stream);
  stream.queue.push_back({tail(stream), Clock::now() + least_delay + delay, std::move(step)});
  stream.tail[&stream] = stream.completed + stream.queue.size();
  if (!std::exchange(started_, true)) std::thread([this] { run(); }).detach();
  work_added_.notify_one();
}

void Scheduler::join(Point& point, const Point& other) {
  for (const auto& [stream, count] : other) {
    if (count > stream->observed) point[stream] = std::max(point[stream], count);
  }
}

Point Scheduler::everything_on(int gpu) {
  Point point;
  for (const Stream& stream : streams_) {
    if (stream.gpu == gpu) join(point, stream.tail);
  }
  return point;
}

bool Scheduler::is_capturing_on(int gpu) const {
  return std::ranges::any_of(streams_,
                             [&](const Stream& each) { return each.gpu == gpu && each.capturing; });
}

bool Scheduler::reached(const Point& point) {
  return std::all_of(point.begin(), point.end(),
                     [](const auto& entry) { return entry.first->completed >= entry.second; });
}

void Scheduler::wait(const Point& point) {
  if (!work_done_.wait_for(mutex_, 30s, [&] { return reached(point); })) {
    Machine::get().refuse(cudaErrorLaunchTimeout, "the host has waited 30 s for a GPU: a deadlock");
  }
}

void Scheduler::observe(const Point& point) {
  for (const auto& [stream, count] : point) stream->observed = std::max(stream->observed, count);
}

Stream& Scheduler::add_stream(int gpu, bool blocking) {
  const auto sloth = random_() % 2 == 0 ? 50us : 1500us;
  return streams_.emplace_back(Stream{streams_.size() + 1, gpu, blocking, sloth});
}

Stream& Scheduler::default_stream(int gpu) {
  Stream*& stream = default_streams_[gpu];
  if (stream == nullptr) stream = &add_stream(gpu, true);
  return *stream;
}

void Scheduler::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_added_.wait(lock, [&] { return !busy_.empty(); });
    std::shuffle(busy_.begin(), busy_.end(), random_);
    bool advanced = false;
    for (Stream* stream : busy_) {
      Operation& next = stream->queue.front();
      if (Clock::now() < next.not_before || !reached(next.after) || !next.step()) continue;
      stream->queue.pop_front();
      ++stream->completed;
      advanced = true;
    }
    std::erase_if(busy_, [](const Stream* stream) { return stream->queue.empty(); });
    if (advanced) work_done_.notify_all();
    lock.unlock();
    advanced ? std::this_thread::yield() : std::this_thread::sleep_for(30us);
    lock.lock();
  }
}

}  // namespace sim
