#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <repliq/report.hpp>

#include "group/fabric.hpp"
#include "model/local_state.hpp"
#include "model/manifest.hpp"
#include "model/source_reader.hpp"

namespace repliq::detail {

/// The holder tells the rest of its domain where the packs lie in its arena, and they borrow them.
void share_addresses(Call& call, const Packs& packs, int holder);

/// Reads into the packs what is still in their sources, where that cannot wait for a push.
void read_sources(LocalState& local, Call& call, const Packs& packs, const Progress& progress);

/// Gets the bytes of an update from the root onto every device of the job.
class Push final : private Supply {
 public:
  Push(LocalState& local, Call& call, const Update& update, int root, Progress progress);

  /// Collective. Throws an AgreedError, before any payload moves, if a rank has failed so far or
  /// lacks the memory; and after it, if the root could not read its sources.
  void run();

 private:
  using PackRange = std::span<const std::shared_ptr<Pack>>;

  void allocate();
  void finish_locally();
  bool ready(const Slice& slice, Queue queue) override;
  void report_progress(std::size_t done);

  LocalState& local_;
  Call& call_;
  const Update& update_;
  int root_;
  Progress progress_;
  std::vector<PackRange> extents_;
  std::shared_ptr<Transfer> transfer_;
  std::optional<SourceReader> reader_;
  std::size_t supplied_bytes_ = 0;
  std::size_t reported_bytes_ = 0;
};

}  // namespace repliq::detail
