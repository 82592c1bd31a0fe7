#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <driver_types.h>

namespace sim {

struct Stream;

/// A vector clock: for each stream, how many of its operations come before some point.
using Point = std::map<Stream*, std::uint64_t>;

struct Operation {
  Point after;
  std::chrono::steady_clock::time_point not_before;
  /// Does what it can without blocking, and says whether it has finished.
  std::function<bool()> step;
};

struct Stream {
  std::uint64_t id;
  int gpu;
  /// Whether it is ordered against the GPU's default stream.
  bool blocking;
  /// How long its operations are held back, at most.
  std::chrono::microseconds sloth;
  /// What its next operation comes after.
  Point tail{};
  std::deque<Operation> queue{};
  std::uint64_t completed = 0;
  /// How many of its operations the host has been told are complete. Only these order anything.
  std::uint64_t observed = 0;
  bool capturing = false;
};

struct Event {
  int gpu;
  std::optional<Point> recorded{};
};

/// Runs streams on a thread of its own, late and in a seeded order. All calls need the mutex.
class Scheduler {
 public:
  Scheduler(std::mutex& mutex, std::mt19937_64& random) : mutex_(mutex), random_(random) {}

  /// A destroyed stream's handle is the next one to be given out, as can happen on hardware.
  cudaStream_t create_stream(int gpu, bool blocking);
  void destroy_stream(cudaStream_t handle);
  /// The null handle is the default stream of the current GPU.
  Stream& stream_even_if_capturing(cudaStream_t handle);
  /// The same, for any use but a capture's own calls. Graphs are not simulated.
  Stream& stream(cudaStream_t handle);

  cudaEvent_t create_event(int gpu);
  void destroy_event(cudaEvent_t handle);
  Event& event(cudaEvent_t handle);
  std::size_t live_handles() const { return streams_by_handle_.size() + events_.size(); }

  /// The point after all that is on the stream, and all that its next operation would wait for.
  const Point& tail(Stream& stream);
  void enqueue(Stream& stream, std::function<bool()> step);
  static void join(Point& point, const Point& other);
  /// The point after all work on a GPU.
  Point everything_on(int gpu);
  bool is_capturing_on(int gpu) const;

  static bool reached(const Point& point);
  /// Blocks, with the mutex released, but tells the host nothing.
  void wait(const Point& point);
  /// The host has learned that the point was reached.
  static void observe(const Point& point);

  std::chrono::milliseconds least_delay{};

 private:
  Stream& add_stream(int gpu, bool blocking);
  Stream& default_stream(int gpu);
  [[noreturn]] void run();

  std::mutex& mutex_;
  std::mt19937_64& random_;
  std::condition_variable_any work_added_;
  std::condition_variable_any work_done_;
  std::list<Stream> streams_;
  std::vector<Stream*> busy_;
  std::map<std::uintptr_t, Stream*> streams_by_handle_;
  std::map<int, Stream*> default_streams_;
  std::map<std::uintptr_t, Event> events_;
  std::uintptr_t events_made_ = 0;
  bool started_ = false;
};

}  // namespace sim
