#include "store/feeder.hpp"

#include <algorithm>

namespace repliq::detail {
namespace {

constexpr std::size_t task_bytes = staging_bytes;

/// Fills `out` with the pack's bytes from `offset`, leaving the padding between arrays as it is.
void read_pack(const Pack& pack, std::size_t offset, Bytes out) {
  for (const Pack::Source& source : pack.sources) {
    const std::size_t begin = std::max(offset, source.offset);
    const std::size_t end = std::min(offset + out.size(), source.offset + source.bytes);
    if (begin >= end) continue;
    source.origin->read(source.position + (begin - source.offset),
                        out.subspan(begin - offset, end - begin));
  }
}

}  // namespace

Feeder::Feeder(Pools& pools, const Packs& packs, int threads) : pools_(pools) {
  for (const auto& pack : packs) {
    if (pack->sources.empty()) continue;
    pack->replicas[pack->home].writer =
        pools.backend().queue(pack->device_of(pack->home), Lane::upload);
    first_task_[pack.get()] = tasks_.size();
    for (std::size_t at = 0; at < pack->bytes; at += task_bytes) {
      tasks_.push_back({pack.get(), at, std::min(task_bytes, pack->bytes - at)});
    }
  }
  done_ = std::vector<std::atomic<bool>>(tasks_.size());

  // The calling thread is one of `threads`, though it may be busy sending.
  const std::size_t helpers =
      tasks_.size() > 1 ? std::min<std::size_t>(std::max(threads - 1, 1), tasks_.size()) : 0;
  try {
    while (helpers_.size() < helpers) helpers_.emplace_back([this] { work([] {}); });
  } catch (const std::exception&) {
    // Fewer threads will do, down to none.
  }
  if (helpers_.empty()) work([] {});
}

bool Feeder::covers(const Pack& pack, std::size_t bytes) {
  while (first_undone_ < done_.size() && done_[first_undone_]) ++first_undone_;
  return first_task_.at(&pack) + ceil_div(bytes, task_bytes) <= first_undone_;
}

void Feeder::finish(const std::function<void()>& between_tasks) {
  work(between_tasks);
  for (std::thread& helper : helpers_) helper.join();
  helpers_.clear();
  if (failure_) std::rethrow_exception(failure_);
  if (tasks_.empty()) return;

  // Sources are all read on the device that was current, so one event covers them.
  const Pack& first = *tasks_.front().pack;
  const Event uploaded = pools_.backend().record(*first.replicas[first.home].writer);
  for (const Task& task : tasks_) {
    task.pack->replicas[task.pack->home].finish_writing(uploaded);
    task.pack->sources = {};
  }
}

void Feeder::work(const std::function<void()>& between_tasks) {
  std::optional<Uploader> uploader;
  for (std::size_t index = next_task_++; index < tasks_.size(); index = next_task_++) {
    try {
      if (!skipping_) run(tasks_[index], uploader);
    } catch (...) {
      if (!skipping_.exchange(true)) failure_ = std::current_exception();
    }
    bytes_done_ += tasks_[index].bytes;
    done_[index] = true;
    between_tasks();
  }
}

void Feeder::run(const Task& task, std::optional<Uploader>& uploader) {
  const Pack& pack = *task.pack;
  const Bytes target(pack.replicas[pack.home].data() + task.offset, task.bytes);
  const Device device = pack.device_of(pack.home);
  if (device.is_host()) return read_pack(pack, task.offset, target);
  if (!uploader) uploader.emplace(pools_, device);
  uploader->upload(target,
                   [&](std::size_t at, Bytes out) { read_pack(pack, task.offset + at, out); });
}

void Feeder::stop() noexcept {
  skipping_ = true;
  for (std::thread& helper : helpers_) helper.join();
}

}  // namespace repliq::detail
