#include "store/immediate_store.hpp"

#include <unordered_set>
#include <utility>

#include "store/compactor.hpp"
#include "store/delivery.hpp"
#include "store/delta/patches.hpp"

namespace repliq::detail {
namespace {

class ImmediateStore final : public StoreState {
 public:
  ImmediateStore(std::shared_ptr<Runtime> runtime, std::string_view name,
                 const StoreOptions& options)
      : StoreState(std::move(runtime), name, options) {}

  Synced sync(Call& call) override {
    const Call::Subject unsent(call, [&] {
      const std::vector<const Revision*> changes = head().get()->arrays.set_after(synced_);
      return changes.empty() ? "" : name_arrays(changes.front()->name, changes.size());
    });
    if (!others_are_behind(call)) return {{synced_, 0, 0, {}}, head().get()};
    SyncReport report = ship(call, {.root = writer()}, head().get(), {}, {});
    return {std::move(report), head().get()};
  }

 private:
  void prepare(const Packs& packs) override {
    for (const auto& pack : packs) pack->fill_remaining_replicas();
  }

  void accept(Proposal proposal, const Packs& packs) override {
    compactor_.tidy(*runtime(), *proposal.version, packs);
    if (runtime()->job.channel().ranks() == 1) {
      synced_ = proposal.version->number();
    } else {
      erased_.insert(proposal.erased.begin(), proposal.erased.end());
    }
    shared_head()->set(std::move(proposal.version));
  }

  SyncReport spread(Call& call, const Publication& publication, Draft& draft) override {
    // A new writer must start from the old one's last commit.
    if (others_are_behind(call) && publication.root != writer()) {
      ship(call, {.root = writer()}, head().get(), {}, {});
    }
    Proposal proposal;
    Packs unread;
    if (call.rank() == publication.root) {
      call.attempt([&] {
        proposal = draft.apply_to(*head().get());
        unread = draft.packer().seal();
        compactor_.tidy(*runtime(), *proposal.version, unread);
      });
    }
    return ship(call, publication, proposal.version, proposal.erased, unread);
  }

  bool others_are_behind(Call& call) const { return call.agree(head().number()) > synced_; }

  bool deltas_pay() const {
    const Runtime& runtime = *this->runtime();
    const bool over_mpi =
        runtime.job.channel().nodes() > 1 && runtime.transport->gpu_links() == nullptr;
    return runtime.topology.groups() > 1 && runtime.deltas_pay(over_mpi);
  }

  /// On the root. The bytes of `unread` may still be in their sources.
  std::pair<Shipment, Message> describe(Call& call, const VersionRef& version,
                                        const std::vector<std::string>& erased, const Packs& unread,
                                        PatchWriter& patches) const {
    Changes changes{version, synced_, {}};
    const auto add_if_gone = [&](const auto& names) {
      for (const std::string& name : names) {
        if (version->arrays.find(name) == nullptr) changes.erased.emplace_back(name);
      }
    };
    add_if_gone(erased_);
    add_if_gone(erased);

    bool read = false;
    if (base_ && deltas_pay()) {
      changes.patch = [&](const Revision& revision) -> std::shared_ptr<Pack> {
        const Revision* old = base_->arrays.find(revision.name);
        // Such arrays have packs of their own.
        if (old == nullptr || old->bytes != revision.bytes || old->bytes < small_array_bytes)
          return nullptr;
        if (!std::exchange(read, true)) read_sources(*runtime(), call, unread, {});
        const bool better = patches.add(*revision.pack, *old->pack, element_bytes(revision.dtype));
        return better ? old->pack->shared_from_this() : nullptr;
      };
    }
    return write_manifest(changes, runtime()->longest_extent(), runtime()->directory);
  }

  /// Makes the root's `version`, which has dropped the names `erased`, every rank's head.
  SyncReport ship(Call& call, const Publication& publication, const VersionRef& version,
                  const std::vector<std::string>& erased, const Packs& unread) {
    Runtime& runtime = *this->runtime();
    const int root = publication.root;
    Shipment shipment;
    Message manifest;
    PatchWriter patches(runtime, call);
    if (call.rank() == root) {
      call.attempt(
          [&] { std::tie(shipment, manifest) = describe(call, version, erased, unread, patches); });
    }
    manifest = call.broadcast(std::move(manifest), root);
    if (manifest.empty()) call.agree();  // The root has failed, so this throws.
    if (call.rank() != root) {
      call.attempt([&] {
        shipment = read_manifest(manifest, *head().get(), runtime.pools, runtime.directory);
        if (publication.check) publication.check(*shipment.version);
      });
    }
    Delivery(runtime, call, shipment, root, publication.progress).run();
    if (!shipment.patches.empty()) deliver_patches(runtime, call, shipment, patches.take(), root);

    for (const auto& pack : shipment.packs) pack->replicated = true;
    for (const Shipment::Patch& patch : std::exchange(shipment.patches, {}))
      patch.pack->replicated = true;
    synced_ = shipment.version->number();
    base_ = deltas_pay() ? shipment.version : nullptr;
    erased_.clear();
    change_writer(root);
    shared_head()->set(shipment.version);

    // Once all have let go of the old version, the next one can take its place and not a third.
    if (runtime.topology.any_shared()) call.agree();
    const int holder = runtime.topology.holder(call.rank(), root);
    if (std::exchange(holder_, holder) == call.rank() && holder != call.rank()) {
      runtime.pools->host_replicas().purge();
    }

    SyncReport report{synced_, shipment.arrays, shipment.bytes, {}};
    if (shipment.bytes > 0) report.transports = runtime.transport_names;
    return report;
  }

  /// The version that every rank has, and the names that were erased after it.
  std::uint64_t synced_ = 0;
  std::unordered_set<std::string> erased_;
  /// That version itself, where deltas may be sent.
  VersionRef base_;
  /// The rank whose arena got the last shipment for this rank's group.
  int holder_ = -1;
  Compactor compactor_;
};

}  // namespace

std::shared_ptr<StoreState> make_immediate_store(const std::shared_ptr<Runtime>& runtime,
                                                 std::string_view name,
                                                 const StoreOptions& options) {
  return std::make_shared<ImmediateStore>(runtime, name, options);
}

}  // namespace repliq::detail
