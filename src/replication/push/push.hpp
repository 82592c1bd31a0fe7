#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include <repliq/report.hpp>

#include "group/fabric.hpp"
#include "model/local_state.hpp"
#include "model/manifest.hpp"
#include "model/source_reader.hpp"
#include "replication/push/stripes.hpp"

namespace repliq::detail {

/// The holder tells the rest of its domain where the packs lie in its arena, and they borrow them.
/// Says whether this rank knows their places, which it does not if the holder has failed.
bool share_addresses(Call& call, const Topology& topology, const Packs& packs, int holder);

/// Reads into the packs what is still in their sources, where that cannot wait for a push.
void read_sources(LocalState& local, Call& call, const Packs& packs, const Progress& progress);

/// Arrays on this rank's first GPU, from which a push takes the root's packs, and into which it
/// puts them elsewhere.
struct LentArrays {
  std::unordered_map<const Pack*, std::vector<LentPart>> by_pack{};
  /// Called once the ranks have agreed to go ahead, before any array is read or written.
  std::function<void()> before_use{};
};

/// Where the bytes of a push come from.
struct PushSources {
  int root = 0;
  Readers readers{};
  LentArrays lent{};
  Progress progress{};
};

/// Gets packs of one tier onto every device of the job, or into every node's host memory. If they
/// are coded, each is an extent of its own.
class Push final : private Supply {
 public:
  Push(LocalState& local, Call& call, const Update& update, const PushSources& sources);

  /// Collective. Throws an AgreedError, before any payload moves, if a rank has failed so far or
  /// lacks the memory; and after it, if a rank could not read its sources.
  void run();

 private:
  void allocate();
  /// The address through which this rank writes a replica, which may lie in its holder's arena.
  std::byte* writable(const Pack& pack, std::size_t replica) const;
  Extent extent_of(const Stripe& stripe) const;
  void prepare();
  /// Collective. Sends everything again, raw, after a rank could not decode some of it.
  void resend();
  void pin_host_replicas();
  void finish_locally();
  bool ready(const Slice& slice, Queue queue) override;
  void report_progress(std::size_t done);

  LocalState& local_;
  Call& call_;
  const Update& update_;
  const PushSources& sources_;
  const bool on_host_;
  const Tier& tier_;
  Transport* transport_;
  /// The rank whose memory holds this rank's replicas.
  const int holder_;
  /// One for each extent of the transfer.
  std::vector<Stripe> stripes_;
  std::shared_ptr<Transfer> transfer_;
  std::optional<SourceReader> reader_;
  std::size_t supplied_bytes_ = 0;
  std::size_t reported_bytes_ = 0;
};

}  // namespace repliq::detail
