#include "model/source_reader.hpp"

#include <algorithm>
#include <map>

namespace repliq::detail {
namespace {

constexpr std::size_t part_bytes = staging_bytes;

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

SourceReader::SourceReader(Pools& pools, std::span<const Part> parts, int threads) : pools_(pools) {
  for (const auto& [pack, offset, target] : parts) {
    const Device device = pack->device_of(pack->home);
    if (!device.is_host())
      pack->replicas[pack->home].writer = pools.backend().queue(device, Lane::upload);
    first_part_.try_emplace(pack, parts_.size());
    for (std::size_t at = 0; at < target.size(); at += part_bytes)
      parts_.push_back(
          {pack, offset + at, target.subspan(at, std::min(part_bytes, target.size() - at))});
  }
  done_ = std::vector<std::atomic<bool>>(parts_.size());

  // The calling thread is one of `threads`, though it may be busy sending.
  const std::size_t helpers =
      parts_.size() > 1 ? std::min<std::size_t>(std::max(threads - 1, 1), parts_.size()) : 0;
  helpers_ = start_helpers(helpers, [this] { work([] {}); });
  if (helpers_.empty()) work([] {});
}

bool SourceReader::covers(const Pack& pack, std::size_t bytes) {
  while (first_undone_ < done_.size() && done_[first_undone_]) ++first_undone_;
  if (first_undone_ == parts_.size()) return true;
  const Part& undone = parts_[first_undone_];
  return undone.pack == &pack ? undone.offset >= bytes : first_part_.at(&pack) < first_undone_;
}

void SourceReader::finish(const std::function<void()>& between_parts) {
  work(between_parts);
  helpers_.clear();
  if (failure_) std::rethrow_exception(failure_);
  std::map<int, Event> uploads;
  for (const auto& [pack, first] : first_part_) {
    Pack::Replica& replica = parts_[first].pack->replicas[pack->home];
    if (replica.writer && !uploads.contains(pack->home))
      uploads[pack->home] = pools_.backend().record(*replica.writer);
    replica.finish_writing(replica.writer ? uploads[pack->home] : nullptr);
  }
}

void SourceReader::work(const std::function<void()>& between_parts) {
  std::optional<Uploader> uploader;
  for (std::size_t index = next_part_++; index < parts_.size(); index = next_part_++) {
    try {
      if (!skipping_) run(parts_[index], uploader);
    } catch (...) {
      if (!skipping_.exchange(true)) failure_ = std::current_exception();
    }
    bytes_done_ += parts_[index].target.size();
    done_[index] = true;
    between_parts();
  }
}

void SourceReader::run(const Part& part, std::optional<Uploader>& uploader) {
  const Pack& pack = *part.pack;
  const Device device = pack.device_of(pack.home);
  if (device.is_host()) return read_pack(pack, part.offset, part.target);
  if (!uploader) uploader.emplace(pools_, device);
  uploader->upload(part.target,
                   [&](std::size_t at, Bytes out) { read_pack(pack, part.offset + at, out); });
}

}  // namespace repliq::detail
