#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <repliq/report.hpp>

#include "store/feeder.hpp"
#include "store/manifest.hpp"
#include "store/runtime.hpp"

namespace repliq::detail {

/// The holder tells the rest of its group where the packs lie in its arena, and they borrow them.
void share_addresses(Runtime& runtime, Call& call, const Packs& packs, int holder);

/// Reads into the packs what is still in their sources, where that cannot wait for a delivery.
void read_sources(Runtime& runtime, Call& call, const Packs& packs, const Progress& progress);

/// Gets the bytes of a shipment from the root onto every device of the job.
class Delivery final : private Supply {
 public:
  Delivery(Runtime& runtime, Call& call, const Shipment& shipment, int root, Progress progress);

  /// Collective. Throws an AgreedError, before any payload moves, if a rank has failed so far or
  /// lacks the memory; and after it, if the root could not read its sources.
  void run();

 private:
  using PackRange = std::span<const std::shared_ptr<Pack>>;

  void allocate();
  void finish_locally();
  bool ready(const Slice& slice, Queue queue) override;
  void report_progress(std::size_t done);

  Runtime& runtime_;
  Call& call_;
  const Shipment& shipment_;
  int root_;
  Progress progress_;
  std::vector<PackRange> extents_;
  std::shared_ptr<Transfer> transfer_;
  std::optional<Feeder> feeder_;
  std::size_t supplied_bytes_ = 0;
  std::size_t reported_bytes_ = 0;
};

}  // namespace repliq::detail
