#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>

#include "codec/chunk.hpp"
#include "core/thread_pool.hpp"
#include "telemetry/traffic.hpp"

namespace repliq::detail {

class CodingJob;

/// After a chunk that has shrunk so far, the link has little to do and the coders much. A thread
/// that polls for both then sleeps for `coding_nap` between polls, to leave them its core.
inline bool keeps_coders_busy(std::size_t coded_bytes, std::size_t bytes) {
  return bytes >= mib && coded_bytes < bytes / 8;
}
inline constexpr std::chrono::microseconds coding_nap{300};

/// The threads that code and decode a rank's chunks, so that the thread which moves them never
/// waits for that. Each takes one chunk at a time, the oldest first. Thread-safe.
class Coders {
 public:
  Coders(Pools& pools, Traffic& traffic, int threads);
  ~Coders() { stop(); }
  Coders(const Coders&) = delete;
  Coders& operator=(const Coders&) = delete;

  std::size_t threads() const noexcept { return threads_; }
  /// Takes its threads from the pool. The first job does that too.
  void start();
  /// Gives them back for good, once they have ended the jobs that they have begun.
  void stop() noexcept;

 private:
  friend class CodingJob;

  void submit(CodingJob& job);
  void withdraw(CodingJob& job) noexcept;
  void work() noexcept;

  Pools& pools_;
  Traffic& traffic_;
  const std::size_t threads_;
  std::mutex mutex_;
  std::condition_variable job_queued_;
  std::condition_variable job_ended_;
  std::deque<CodingJob*> queue_;
  bool stopping_ = false;
  std::atomic<std::size_t> running_ = 0;
  std::deque<Task> workers_;
};

/// One chunk to encode or to decode, for one thread to poll. Its memory must outlive it.
class CodingJob {
 public:
  /// Encodes into `out`, once the values are `ready`. For lack of memory it leaves the chunk raw.
  CodingJob(Coders& coders, Chunk chunk, Event ready, Bytes out);
  /// Decodes. For lack of memory or of a base it fails, but that does not count as a rejection.
  CodingJob(Coders& coders, Chunk chunk, const ChunkHeader& header, ConstBytes payload);
  ~CodingJob() { cancel(); }
  CodingJob(const CodingJob&) = delete;
  CodingJob& operator=(const CodingJob&) = delete;

  /// Starts it once its inputs are ready, and says whether it is over. Throws what a GPU threw.
  bool poll();
  /// After this it touches no memory, and is over. It waits if a thread has begun it.
  void cancel() noexcept;

  // These three are for a job that is over.

  const ChunkHeader& header() const noexcept { return header_; }
  /// Whether the chunk has been decoded to the right values.
  bool is_sound() const noexcept { return is_sound_; }
  /// How long it took, over the number of such jobs that can run in that time.
  double seconds() const noexcept { return seconds_; }

 private:
  friend class Coders;
  enum class State { waiting, submitted, over };

  void run() noexcept;

  Coders& coders_;
  Chunk chunk_;
  Event ready_;
  ChunkHeader header_;
  Bytes out_;
  ConstBytes payload_;
  std::atomic<State> state_ = State::waiting;
  bool is_sound_ = false;
  double seconds_ = 0;
  std::exception_ptr error_;
};

}  // namespace repliq::detail
