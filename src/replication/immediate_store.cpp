#include "replication/immediate_store.hpp"

#include <unordered_set>
#include <utility>

#include "codec/policy.hpp"
#include "model/compactor.hpp"
#include "replication/push/patches.hpp"
#include "replication/push/push.hpp"

namespace repliq::detail {
namespace {

class ImmediateStore final : public StoreState {
 public:
  ImmediateStore(std::shared_ptr<Replicator> replicator, std::string_view name,
                 const StoreOptions& options)
      : StoreState(std::move(replicator), name, options) {}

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
    compactor_.tidy(local(), *proposal.version, packs);
    if (group().peers().ranks() == 1) {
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
        compactor_.tidy(local(), *proposal.version, unread);
      });
    }
    return ship(call, publication, proposal.version, proposal.erased, unread);
  }

  bool others_are_behind(Call& call) const { return call.agree(head().number()) > synced_; }

  bool deltas_pay() const {
    const bool over_network =
        group().peers().nodes() > 1 && group().fabric().transport->gpu_links() == nullptr;
    return group().fabric().topology.domains() > 1 && detail::deltas_pay(local(), over_network);
  }

  /// On the root. The bytes of `unread` may still be in their sources.
  std::pair<PushPlan, Message> describe(Call& call, const VersionRef& version,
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
        if (!std::exchange(read, true)) read_sources(local(), call, unread, {});
        const bool better = patches.add(*revision.pack, *old->pack, element_bytes(revision.dtype));
        return better ? old->pack->shared_from_this() : nullptr;
      };
    }
    return write_manifest(changes, group().fabric().longest_extent, local().directory);
  }

  /// Makes the root's `version`, which has dropped the names `erased`, every rank's head.
  SyncReport ship(Call& call, const Publication& publication, const VersionRef& version,
                  const std::vector<std::string>& erased, const Packs& unread) {
    const int root = publication.root;
    PushPlan plan;
    Message manifest;
    PatchWriter patches(local(), call);
    if (call.rank() == root) {
      call.attempt(
          [&] { std::tie(plan, manifest) = describe(call, version, erased, unread, patches); });
    }
    manifest = call.broadcast(std::move(manifest), root);
    if (manifest.empty()) call.agree();  // The root has failed, so this throws.
    if (call.rank() != root) {
      call.attempt([&] {
        plan = read_manifest(manifest, *head().get(), local().pools, local().directory);
        if (publication.check) publication.check(*plan.version);
      });
    }
    Push(local(), call, plan, root, publication.progress).run();
    if (!plan.patches.empty()) deliver_patches(local(), call, plan, patches.take(), root);

    for (const auto& pack : plan.packs) pack->replicated = true;
    for (const PushPlan::Patch& patch : std::exchange(plan.patches, {}))
      patch.pack->replicated = true;
    synced_ = plan.version->number();
    base_ = deltas_pay() ? plan.version : nullptr;
    erased_.clear();
    change_writer(root);
    shared_head()->set(plan.version);

    // Once all have let go of the old version, the next one can take its place and not a third.
    if (group().fabric().topology.any_shared()) call.agree();
    const int holder = group().fabric().topology.holder(call.rank(), root);
    if (std::exchange(holder_, holder) == call.rank() && holder != call.rank()) {
      local().pools->host_replicas().purge();
    }

    SyncReport report{synced_, plan.arrays, plan.bytes, {}};
    if (plan.bytes > 0) report.transports = group().fabric().transport_names;
    return report;
  }

  /// The version that every rank has, and the names that were erased after it.
  std::uint64_t synced_ = 0;
  std::unordered_set<std::string> erased_;
  /// That version itself, where deltas may be sent.
  VersionRef base_;
  /// The rank whose arena got the last push for this rank's domain.
  int holder_ = -1;
  Compactor compactor_;
};

}  // namespace

std::shared_ptr<StoreState> make_immediate_store(const std::shared_ptr<Replicator>& replicator,
                                                 std::string_view name,
                                                 const StoreOptions& options) {
  return std::make_shared<ImmediateStore>(replicator, name, options);
}

}  // namespace repliq::detail
