#include "replication/store_state.hpp"

#include <utility>

#include "replication/immediate_store.hpp"
#include "replication/lazy_store.hpp"
#include "replication/service.hpp"

namespace repliq::detail {

std::shared_ptr<StoreState> StoreState::make(std::shared_ptr<Replicator> replicator,
                                             std::string_view name, const StoreOptions& options) {
  const bool lazy = options.mode == Sync::lazy;
  const std::string limit =
      options.pin_limit == unlimited ? "" : fmt::format(" and pin_limit {}", options.pin_limit);
  std::shared_ptr<StoreState> store;
  replicator->group->run(fmt::format("the making of {}store {} with writer {}{}",
                                     lazy ? "lazy " : "", quote(name), options.writer, limit),
                         [&](Call& call) {
                           // Messages about a store that could not be made must not reach the next.
                           call.agree();
                           ++replicator->stores_made;
                           call.attempt([&] {
                             store = lazy ? make_lazy_store(replicator, name, options)
                                          : make_immediate_store(replicator, name, options);
                           });
                           call.agree();
                         });
  return store;
}

StoreState::StoreState(std::shared_ptr<Replicator> replicator, std::string_view name,
                       const StoreOptions& options)
    : replicator_(std::move(replicator)),
      local_(*replicator_->local),
      name_(name),
      options_(options),
      id_(replicator_->stores_made),
      writer_(options.writer) {
  require_rank(options.writer, "writer");
  if (options.mode != Sync::lazy && options.pin_limit != unlimited) {
    reject("store {} has a pin_limit, which needs lazy mode", quote(name));
  }
}

void StoreState::require_writer() const {
  if (writer_ != group().rank()) {
    fail(ErrorCode::not_writer, "rank {} cannot change store {}: its writer is rank {}",
         group().rank(), quote(name_), writer());
  }
}

bool StoreState::ask_after_writer() const noexcept {
  const int rank = writer();
  if (options_.mode != Sync::lazy || rank == group().rank()) return false;
  replicator_->service->ask_after(rank);
  return true;
}

void StoreState::require_live_writer() const {
  if (ask_after_writer()) group().require_sound();
}

void StoreState::require_rank(int rank, std::string_view role) const {
  const int ranks = group().peers().ranks();
  if (rank < 0 || rank >= ranks) {
    reject("the {} cannot be rank {}: the job has ranks 0 to {}", role, rank, ranks - 1);
  }
}

std::unique_ptr<Draft> StoreState::new_draft() const {
  return std::make_unique<Draft>(local_, group().fabric().longest_extent,
                                 options_.mode == Sync::lazy ? std::optional(id_) : std::nullopt);
}

std::uint64_t StoreState::commit(Draft& draft) {
  const TraceScope traced(group().trace(), Trace::Kind::local, "commit");
  const Packs& packs = draft.packer().seal();
  prepare(packs);
  const std::lock_guard lock(write_mutex_);
  if (in_call_) {
    reject("cannot commit to store {} from inside a collective call on it", quote(name_));
  }
  require_writer();
  Proposal proposal = draft.apply_to(*head_->get());
  const std::uint64_t number = proposal.version->number();
  accept(std::move(proposal), packs);
  draft.note_committed();
  return number;
}

void StoreState::run(std::string_view action, const std::function<void(Call&)>& body,
                     const std::function<void(Call&)>& rest) {
  group().run(fmt::format("{} on store {} (#{})", action, quote(name_), id_), [&](Call& call) {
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

SyncReport StoreState::publish(Call& call, const Publication& publication) {
  const std::unique_ptr<Draft> draft = new_draft();
  call.attempt([&] {
    require_rank(publication.root, "root");
    if (call.rank() != publication.root) return;
    publication.write(*draft);
    draft->packer().seal();
  });
  return spread(call, publication, *draft);
}

void StoreState::hand_over(Call& call, int rank) {
  call.attempt([&] { require_rank(rank, "writer"); });
  sync(call);
  change_writer(rank);
}

}  // namespace repliq::detail
