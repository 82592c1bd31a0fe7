#include "replication/lazy_store.hpp"

#include <utility>

#include "model/commit_digests.hpp"
#include "replication/log/history.hpp"
#include "replication/push/push.hpp"
#include "replication/service.hpp"

namespace repliq::detail {
namespace {

class LazyStore final : public StoreState {
 public:
  LazyStore(const std::shared_ptr<Replicator>& replicator, std::string_view name,
            const StoreOptions& options)
      : StoreState(replicator, name, options) {
    replicator->start_service(name);
    history_ = std::make_shared<History>(*replicator, id(), options.writer, shared_head());
    history_->start();
  }
  ~LazyStore() override {
    if (!group().is_forked()) history_->leave();
  }

  Synced sync(Call& call) override {
    const std::uint64_t newest = call.agree(head().number());
    call.wait("the writer's announcement", [&] { return head().number() >= newest; });
    VersionRef version = head().get();
    call.agree();  // Until then the writer does not commit.
    return {{newest, 0, 0, {}}, std::move(version)};
  }

 private:
  void prepare(const Packs& packs) override {
    for (const auto& pack : packs) local().directory.add(pack);
  }

  void accept(Proposal proposal, const Packs& /*packs*/) override {
    group().require_sound();  // Or no other rank would hear of it.
    history_->check_pins(*proposal.version, options().pin_limit, name());
    history_->commit(std::move(proposal.version));
  }

  SyncReport spread(Call& call, const Publication& publication, Draft& draft) override {
    const int root = publication.root;
    VersionRef next;
    Message description;
    {
      const VersionRef base = sync(call).version;
      if (call.rank() == root) {
        call.attempt([&] {
          const Packs& packs = draft.packer().seal();
          read_sources(local(), call, packs, publication.progress);
          record_digests(*local().pools, packs,
                         local().backend().queue(local().current_device(), Lane::upload));
          prepare(packs);
          next = draft.apply_to(*base).version;
          description = write_description(*next, *base);
        });
      }
      description = call.broadcast(std::move(description), root);
      if (description.empty()) call.agree();  // The root has failed, so this throws.
      call.attempt([&] {
        if (!next)
          next = read_description(description, *base, id(), local().pools, local().directory);
        if (call.rank() != root && publication.check) publication.check(*next);
        if (call.rank() == writer()) history_->check_pins(*next, options().pin_limit, name());
      });
    }
    call.agree();

    SyncReport report{next->number(), 0, 0, {}};
    for (const Revision* revision : next->arrays.set_after(next->number() - 1)) {
      ++report.arrays;
      report.bytes += revision->bytes;
    }
    if (call.rank() != root)
      local().traffic().unfetched_bytes += next->bytes_written_since(*head().get());
    StoreState::change_writer(root);
    history_->hand_over(root, std::move(next));
    return report;
  }

  void change_writer(int rank) override {
    StoreState::change_writer(rank);
    history_->hand_over(rank, nullptr);
  }

  std::shared_ptr<History> history_;
};

}  // namespace

std::shared_ptr<StoreState> make_lazy_store(const std::shared_ptr<Replicator>& replicator,
                                            std::string_view name, const StoreOptions& options) {
  return std::make_shared<LazyStore>(replicator, name, options);
}

}  // namespace repliq::detail
