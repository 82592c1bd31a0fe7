#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "memory/staging.hpp"
#include "store/pack.hpp"

namespace repliq::detail {

/// Reads the sources of packs into their home replicas, in order, on background threads.
///
/// After a failure it skips the rest, and counts it as done: the other ranks are waiting for those
/// bytes, and learn of the error once the transfer has ended.
class Feeder {
 public:
  Feeder(Pools& pools, const Packs& packs, int threads);
  ~Feeder() { stop(); }
  Feeder(const Feeder&) = delete;
  Feeder& operator=(const Feeder&) = delete;

  /// Whether a pack's first `bytes` are in place, or queued on the upload lane.
  bool covers(const Pack& pack, std::size_t bytes);
  std::size_t bytes_done() const noexcept { return bytes_done_; }
  /// Helps with what is left, calling `between_tasks` as it goes, and marks the replicas filled.
  /// Throws the first failure.
  void finish(const std::function<void()>& between_tasks);

 private:
  struct Task {
    Pack* pack;
    std::size_t offset;
    std::size_t bytes;
  };

  void work(const std::function<void()>& between_tasks);
  void run(const Task& task, std::optional<Uploader>& uploader);
  void stop() noexcept;

  Pools& pools_;
  std::vector<Task> tasks_;
  std::unordered_map<const Pack*, std::size_t> first_task_;
  std::vector<std::atomic<bool>> done_;
  std::size_t first_undone_ = 0;
  std::atomic<std::size_t> next_task_ = 0;
  std::atomic<std::size_t> bytes_done_ = 0;
  std::atomic<bool> skipping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> helpers_;
};

}  // namespace repliq::detail
