#include "store/store_state.hpp"

#include <utility>

#include "store/delivery.hpp"

namespace repliq::detail {

StoreState::StoreState(std::shared_ptr<Runtime> runtime, std::string_view name,
                       const StoreOptions& options)
    : runtime_(std::move(runtime)), name_(name), writer_(options.writer) {
  runtime_->job.run(
      fmt::format("the making of store {} with writer {}", quote(name), options.writer),
      [&](Call& call) {
        call.attempt([&] { require_rank(options.writer, "writer"); });
        call.agree();
        label_ = fmt::format("store {} (#{})", quote(name), ++runtime_->stores_made);
      });
}

void StoreState::require_writer() const {
  if (writer_ != runtime_->rank()) {
    fail(ErrorCode::not_writer, "rank {} cannot change store {}: its writer is rank {}",
         runtime_->rank(), quote(name_), writer());
  }
}

void StoreState::require_rank(int rank, std::string_view role) const {
  const int ranks = runtime_->job.channel().ranks();
  if (rank < 0 || rank >= ranks) {
    reject("the {} cannot be rank {}: the job has ranks 0 to {}", role, rank, ranks - 1);
  }
}

std::uint64_t StoreState::commit(Draft& draft) {
  for (const auto& pack : draft.packer().seal()) pack->fill_remaining_replicas();

  const std::lock_guard lock(write_mutex_);
  if (in_call_)
    reject("cannot commit to store {} from inside a collective call on it", quote(name_));
  require_writer();
  Proposal proposal = draft.apply_to(*head_);
  const std::uint64_t number = proposal.version->number();
  if (runtime_->job.channel().ranks() == 1) {
    synced_ = number;
  } else {
    erased_.insert(proposal.erased.begin(), proposal.erased.end());
  }
  install(std::move(proposal.version));
  return number;
}

void StoreState::run(std::string_view action, const std::function<void(Call&)>& body,
                     const std::function<void(Call&)>& rest) {
  runtime_->job.run(fmt::format("{} on {}", action, label_), [&](Call& call) {
    {
      const std::lock_guard lock(write_mutex_);
      const std::unique_ptr<bool, void (*)(bool*)> until_done(&in_call_,
                                                              [](bool* flag) { *flag = false; });
      in_call_ = true;
      body(call);
    }
    if (rest) rest(call);
  });
}

SyncReport StoreState::sync(Call& call) {
  if (!others_are_behind(call)) return {synced_, 0, 0, {}};
  return spread(call, {.root = writer_}, {head_});
}

SyncReport StoreState::publish(Call& call, const Publication& publication) {
  const bool is_root = call.rank() == publication.root;
  Draft draft(*runtime_);
  call.attempt([&] {
    require_rank(publication.root, "root");
    if (!is_root) return;
    publication.write(draft);
    draft.packer().seal();
  });
  // A new writer must start from the old one's last commit.
  if (others_are_behind(call) && publication.root != writer_) {
    spread(call, {.root = writer_}, {head_});
  }

  Proposal proposal;
  if (is_root) call.attempt([&] { proposal = draft.apply_to(*head_); });
  return spread(call, publication, proposal);
}

void StoreState::hand_over(Call& call, int rank) {
  call.attempt([&] { require_rank(rank, "writer"); });
  sync(call);
  writer_ = rank;
}

bool StoreState::others_are_behind(Call& call) { return call.agree(head_->number()) > synced_; }

SyncReport StoreState::spread(Call& call, const Publication& publication,
                              const Proposal& proposal) {
  const int root = publication.root;
  Shipment shipment;
  Message manifest;
  if (call.rank() == root) {
    call.attempt([&] {
      Changes changes{proposal.version, synced_, {}};
      const auto add_if_gone = [&](const auto& names) {
        for (const std::string& name : names) {
          if (proposal.version->arrays.find(name) == nullptr) changes.erased.emplace_back(name);
        }
      };
      add_if_gone(erased_);
      add_if_gone(proposal.erased);
      std::tie(shipment, manifest) =
          write_manifest(changes, runtime_->longest_extent(), directory_);
    });
  }
  manifest = call.broadcast(std::move(manifest), root);
  if (manifest.empty()) call.agree();  // The root has failed, so this throws.
  if (call.rank() != root) {
    call.attempt([&] {
      shipment = read_manifest(manifest, *head_, runtime_->pools, directory_);
      if (publication.check) publication.check(*shipment.version);
    });
  }
  Delivery(*runtime_, call, shipment, root, publication.progress).run();

  for (const auto& pack : shipment.packs) pack->replicated = true;
  synced_ = shipment.version->number();
  erased_.clear();
  writer_ = root;
  install(shipment.version);

  // Once all have let go of the old version, the next one can take its place and not a third.
  const Topology& topology = runtime_->topology;
  if (topology.any_shared()) call.agree();
  const int holder = topology.holder(call.rank(), root);
  if (std::exchange(holder_, holder) == call.rank() && holder != call.rank()) {
    runtime_->pools->host_replicas().purge();
  }

  SyncReport report{synced_, shipment.arrays, shipment.bytes, {}};
  if (shipment.bytes > 0) report.transports = runtime_->transport_names;
  return report;
}

void StoreState::install(VersionRef version) noexcept {
  const std::lock_guard lock(head_mutex_);
  head_.swap(version);  // The old one is freed after the lock has gone.
}

}  // namespace repliq::detail
