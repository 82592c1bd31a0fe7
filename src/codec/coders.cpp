#include "codec/coders.hpp"

#include <algorithm>
#include <utility>

namespace repliq::detail {

// More than eight would need more chunks in flight, and be held back by the memory's bandwidth.
Coders::Coders(Pools& pools, Traffic& traffic, int threads)
    : pools_(pools), traffic_(traffic), threads_(std::min(threads, 8)) {}

void Coders::stop() noexcept {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  const std::deque<Task> workers = std::exchange(workers_, {});
  lock.unlock();
  job_queued_.notify_all();
}

void Coders::start() {
  const std::lock_guard lock(mutex_);
  if (workers_.empty() && !stopping_) workers_ = start_helpers(threads_, [this] { work(); });
}

void Coders::submit(CodingJob& job) {
  start();
  std::unique_lock lock(mutex_);
  if (workers_.empty()) {
    lock.unlock();
    job.run();  // The system has no thread to spare.
    job.state_ = CodingJob::State::over;
    return;
  }
  queue_.push_back(&job);
  job.state_ = CodingJob::State::submitted;
  lock.unlock();
  job_queued_.notify_one();
}

void Coders::withdraw(CodingJob& job) noexcept {
  std::unique_lock lock(mutex_);
  if (std::erase(queue_, &job) == 0)
    job_ended_.wait(lock, [&] { return job.state_ == CodingJob::State::over; });
}

void Coders::work() noexcept {
  std::unique_lock lock(mutex_);
  while (true) {
    job_queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (stopping_) return;
    CodingJob& job = *queue_.front();
    queue_.pop_front();
    lock.unlock();
    job.run();
    lock.lock();
    job.state_ = CodingJob::State::over;
    job_ended_.notify_all();
  }
}

CodingJob::CodingJob(Coders& coders, Chunk chunk, Event ready, Bytes out)
    : coders_(coders),
      chunk_(std::move(chunk)),
      ready_(std::move(ready)),
      header_{chunk_.bytes.size()},
      out_(out) {}

CodingJob::CodingJob(Coders& coders, Chunk chunk, const ChunkHeader& header, ConstBytes payload)
    : coders_(coders), chunk_(std::move(chunk)), header_(header), payload_(payload) {}

bool CodingJob::poll() {
  // No thread blocks on work that may never end, such as the application's own.
  if (state_ == State::waiting && done(ready_) && done(chunk_.base.ready)) coders_.submit(*this);
  if (state_ != State::over) return false;
  chunk_.base = {};
  if (error_) std::rethrow_exception(error_);
  return true;
}

void CodingJob::cancel() noexcept {
  if (state_ == State::submitted) coders_.withdraw(*this);
  state_ = State::over;
}

void CodingJob::run() noexcept {
  Traffic& traffic = coders_.traffic_;
  const Clock::time_point start = Clock::now();
  const std::size_t running = ++coders_.running_;
  const bool encodes = !out_.empty();
  try {
    if (encodes) {
      header_ = encode_chunk(coders_.pools_, chunk_, out_);
      traffic.bytes_encoded += header_.coding != Coding::raw ? chunk_.bytes.size() : 0;
    } else if (header_.coding != Coding::steps || chunk_.base.start) {
      is_sound_ = decode_chunk(coders_.pools_, chunk_, header_, payload_);
      auto& saved = header_.coding == Coding::steps ? traffic.bytes_saved_by_deltas
                                                    : traffic.bytes_saved_by_compression;
      is_sound_ ? saved += chunk_.bytes.size() - payload_.size() : ++traffic.deltas_rejected;
    }
  } catch (const std::bad_alloc&) {
    // The chunk travels raw.
  } catch (...) {
    error_ = std::current_exception();
  }
  const double seconds = in_seconds(Clock::now() - start);
  (encodes ? traffic.seconds_encoding : traffic.seconds_decoding) += seconds;
  --coders_.running_;
  // Steps on a GPU take turns, so this one has waited for those that were running.
  const bool took_turns = header_.coding == Coding::steps && !chunk_.device.is_host();
  seconds_ = seconds / static_cast<double>(took_turns ? running : coders_.threads());
}

}  // namespace repliq::detail
