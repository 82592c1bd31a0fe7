#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/thread_pool.hpp"
#include "memory/staging.hpp"
#include "model/pack.hpp"

namespace repliq::detail {

/// Reads sources into their packs' home replicas, in order, on background threads.
///
/// After a failure it skips the rest, and counts it as done: the other ranks are waiting for those
/// bytes, and learn of the error once the transfer has ended.
class SourceReader {
 public:
  /// Some of a pack's bytes, and the address through which they can be written.
  struct Part {
    Pack* pack;
    std::size_t offset;
    Bytes target;
  };

  /// The parts of one pack follow each other, in order.
  SourceReader(Pools& pools, std::span<const Part> parts, int threads);
  ~SourceReader() { skipping_ = true; }
  SourceReader(const SourceReader&) = delete;
  SourceReader& operator=(const SourceReader&) = delete;

  /// Whether its parts among a pack's first `bytes` are in place, or queued on the upload lane.
  bool covers(const Pack& pack, std::size_t bytes);
  std::size_t bytes_done() const noexcept { return bytes_done_; }
  /// Helps with what is left, calling `between_parts` as it goes, and marks the replicas
  /// filled, so whatever else writes them must have finished. Throws the first failure.
  void finish(const std::function<void()>& between_parts);

 private:
  void work(const std::function<void()>& between_parts);
  void run(const Part& part, std::optional<Uploader>& uploader);

  Pools& pools_;
  std::vector<Part> parts_;
  std::unordered_map<const Pack*, std::size_t> first_part_;
  std::vector<std::atomic<bool>> done_;
  std::size_t first_undone_ = 0;
  std::atomic<std::size_t> next_part_ = 0;
  std::atomic<std::size_t> bytes_done_ = 0;
  std::atomic<bool> skipping_ = false;
  std::exception_ptr failure_;
  /// Last, so that they have finished before the rest is destroyed.
  std::deque<Task> helpers_;
};

}  // namespace repliq::detail
