#include "replication/store_state.hpp"

#include <utility>

#include "model/commit_digests.hpp"
#include "replication/follow/publisher.hpp"
#include "replication/log/history.hpp"
#include "replication/push/coding.hpp"
#include "replication/push/update.hpp"
#include "replication/rejoin.hpp"
#include "replication/service.hpp"

namespace repliq::detail {

StoreState::StoreState(const std::shared_ptr<Replicator>& replicator, std::string_view name,
                       const StoreOptions& options, const std::optional<Rejoining>& rejoining)
    : local_(*replicator->local), name_(name), options_(options) {
  join(replicator, options.writer, rejoining);
}

StoreState::StoreState(const std::shared_ptr<Replicator>& replicator, std::string_view name)
    : replicator_(replicator),
      local_(*replicator->local),
      name_(name),
      options_{.mode = Sync::lazy, .writer = no_rank},
      writer_(no_rank),
      history_(std::make_shared<History>(*replicator, key_, server_peer, true, head_)) {
  history_->start();
  replicator->service->note_change(history_->id());
}

StoreState::~StoreState() {
  // In a forked child the context keeps the publisher, whose threads are not there to be ended.
  stop_serving();
  if (!local_.is_forked()) history_->leave();
}

VersionRef StoreState::pin_head() const {
  const bool is_reader = is_lazy() && writer() != group().rank() && !local_.is_forked();
  if (is_reader) replicator_->service->catch_up();
  VersionRef version = head_->get();
  if (is_reader) history_->watch_head();
  return version;
}

std::shared_ptr<Publisher> StoreState::serve(std::string_view address, const std::string& token,
                                             const ServeOptions& options) {
  const std::lock_guard lock(publisher_mutex_);
  if (publisher_) reject("store {} is served already, at {}", quote(name_), publisher_->address());
  Serving serving{std::string(address), token, options};
  if (!group().is_outsider()) {
    publisher_ = std::make_shared<Publisher>(*replicator_, history_, key_, address, token, options);
    const std::string& given = publisher_->address();
    serving.address.replace(address.rfind(':'), std::string::npos, given, given.rfind(':'));
  } else if (host_of(address).empty() || address.ends_with(":0")) {
    reject("a newcomer begins to serve only once it has joined its job, and so needs a fixed port");
  }
  serving_ = std::move(serving);
  return publisher_;
}

std::shared_ptr<Publisher> StoreState::resume_serving() {
  const std::optional<Serving> serving = serving_;
  if (!serving || identity_ == 0) return nullptr;
  try {
    return serve(serving->address, serving->token, serving->options);
  } catch (const Error& error) {
    group().log().error(fmt::format("store {} is not served: {}", quote(name_), error.what()));
    return nullptr;
  }
}

std::shared_ptr<Publisher> StoreState::publisher() const {
  const std::lock_guard lock(publisher_mutex_);
  return publisher_;
}

void StoreState::stop_serving() noexcept {
  if (local_.is_forked()) return;
  const std::lock_guard lock(publisher_mutex_);
  if (publisher_) std::exchange(publisher_, nullptr)->stop();
  serving_.reset();
}

void StoreState::join(const std::shared_ptr<Replicator>& replicator, int writer,
                      const std::optional<Rejoining>& rejoining) {
  std::optional<Serving> serving = serving_;
  stop_serving();
  serving_ = std::move(serving);
  const std::string limit =
      options_.pin_limit == unlimited ? "" : fmt::format(" and pin_limit {}", options_.pin_limit);
  const std::string description =
      fmt::format("the making of {}store {} with writer {}{}", is_lazy() ? "lazy " : "",
                  quote(name_), writer, limit);
  replicator->group->run(description, [&](Call& call) {
    const std::uint64_t newest = call.agree(head_->number());
    std::vector<VersionRef> offers;
    if (identity_ != 0) offers = fallbacks_ ? fallbacks_->list() : std::vector{head_->get()};
    if (identity_ == 0 && is_lazy() && call.endpoint().tenure() != nullptr)
      fallbacks_ = std::make_shared<Fallbacks>();
    // Messages about a store that could not be made must not reach the next.
    ++replicator->stores_made;
    std::shared_ptr<History> history;
    call.attempt([&] {
      call.require_rank(writer, "writer");
      if (!is_lazy() && options_.pin_limit != unlimited)
        reject("store {} has a pin_limit, which needs lazy mode", quote(name_));
      if (is_lazy() || newest > 0) replicator->start_service(name_);
      history = std::make_shared<History>(*replicator, key_, writer, is_lazy(), head_, fallbacks_);
    });
    call.agree();
    Inheritance inherited;
    if (newest > 0) {
      inherited = inherit(
          *replicator, call, *history,
          {newest + 1, is_lazy(), head_->get(), std::move(offers), rejoining.value().on_choice});
    } else if (rejoining) {
      rejoining->on_choice(0, 0, true);
    }
    history->start();
    call.agree();  // No rank hears of the store before it has started.
    if (inherited.version) history->resume(inherited.version, inherited.owners);
    history_ = std::move(history);
  });
  identity_ = rejoining ? rejoining->identity
              : replicator->group->is_outsider()
                  ? 0
                  : replicator->group->peers().id() + replicator->stores_made;
  replicator_ = replicator;
  writer_ = writer;
  keeps_bases_ = false;
  last_shards_ = {};
}

void StoreState::refuse_if_follower() const {
  if (replicator_->follows)
    fail(ErrorCode::not_writer, "cannot change store {}: this process only follows it",
         quote(name_));
}

void StoreState::require_writer() const {
  refuse_if_follower();
  if (writer_ != group().rank()) {
    fail(ErrorCode::not_writer, "rank {} cannot change store {}: its writer is rank {}",
         group().rank(), quote(name_), writer());
  }
}

bool StoreState::ask_after_writer() const noexcept {
  const int rank = writer();
  if (!is_lazy() || rank == group().rank()) return false;
  replicator_->service->ask_after(rank);
  return true;
}

std::unique_ptr<Draft> StoreState::new_draft() const {
  return std::make_unique<Draft>(
      local_, Packing{key_, group().rank(), group().fabric().longest_extent, is_lazy()});
}

std::uint64_t StoreState::commit(Draft& draft) {
  const TraceScope traced(group().trace(), Trace::Kind::local, "commit");
  group().synchronize();  // The values may come from an average that is still queued.
  for (const auto& pack : draft.packer().seal()) {
    if (!is_lazy()) pack->fill_remaining_replicas();
  }
  const std::lock_guard lock(write_mutex_);
  if (in_call_) {
    reject("cannot commit to store {} from inside a collective call on it", quote(name_));
  }
  require_writer();
  if (!group().is_outsider()) group().require_member(false, "commit");
  if (is_lazy()) group().require_survivor();  // Or no other rank would ever hear of it.
  for (const auto& pack : draft.packer().packs()) pack->owner = group().rank();
  Proposal proposal = draft.apply_to(*head_->get(), compactor_);
  const std::uint64_t number = proposal.version->number();
  history_->check_pins(*proposal.version, options_.pin_limit);
  if (keeps_bases_) {
    for (const Revision* dropped : proposal.version->arrays.dropped_from(head_->get()->arrays)) {
      // A pack's successor is the one that starts with an array of the same name.
      if (dropped->pack->replicated && dropped->name == dropped->pack->array_name)
        replicator_->bases->keep(*dropped->pack);
    }
  }
  history_->commit(std::move(proposal));
  draft.note_committed();
  local_.pools->give_back_freed();
  return number;
}

void StoreState::run(std::string_view action, const std::function<void(Call&)>& body,
                     const std::function<void(Call&)>& rest) {
  group().run(fmt::format("{} on store {} (#{})", action, quote(name_), history_->id()),
              [&](Call& call) {
                {
                  const std::lock_guard lock(write_mutex_);
                  const std::unique_ptr<bool, void (*)(bool*)> until_done(
                      &in_call_, [](bool* flag) { *flag = false; });
                  in_call_ = true;
                  body(call);
                }
                if (rest) rest(call);
              });
  local_.pools->give_back_freed();
}

void StoreState::sync_with_server() const {
  if (replicator_->follows) replicator_->service->sync();
}

StoreState::Synced StoreState::sync(Call& call) {
  const Call::Subject unsent(call, [&] {
    const VersionRef version = head_->get();
    const std::vector<const Revision*> changes = version->arrays.set_after(history_->epoch_start());
    return is_lazy() || changes.empty() ? "" : name_arrays(changes.front()->name, changes.size());
  });
  Synced synced{{call.agree(head_->number()), 0, 0, {}}, nullptr};
  if (is_lazy()) {
    call.wait("the writer's announcement",
              [&] { return head_->number() >= synced.report.version; });
  } else if (call.ranks() > 1 && synced.report.version > history_->epoch_start()) {
    synced.report =
        spread(call, {.root = writer()}, {call.rank() == writer() ? head_->get() : nullptr}, {});
  }
  synced.version = pin_head();
  if (is_lazy()) call.agree();  // Until then the writer does not commit.
  return synced;
}

SyncReport StoreState::publish(Call& call, const Publication& publication) {
  const bool is_root = call.rank() == publication.root;
  const std::unique_ptr<Draft> draft = new_draft();
  call.attempt([&] {
    refuse_if_follower();
    call.require_rank(publication.root, "root");
    if (is_root) group().synchronize();
    if (is_root) publication.write(*draft);
    draft->packer().seal();
  });
  // The writer's commits travel with its own push, but any other change must start from them.
  if (is_lazy() || publication.root != writer()) {
    sync(call);
  } else {
    call.agree();
  }
  const Packs& packs = draft->packer().packs();
  Proposal proposal;
  call.attempt([&] {
    if (!is_root) return;
    if (is_lazy() && !publication.lend) {
      read_sources(local_, call, packs, publication.progress);
      take_digests(packs);
    }
    proposal = draft->apply_to(*head_->get(), compactor_);
  });
  return spread(call, publication, proposal, packs);
}

SyncReport StoreState::spread(Call& call, const Publication& publication, const Proposal& proposal,
                              const Packs& packs) {
  const int root = publication.root;
  PushSources sources{.root = root, .progress = publication.progress};
  if (publication.find_readers && !is_lazy()) sources.readers = publication.find_readers(call);
  Update update;
  Message manifest;
  call.attempt([&] {
    if (call.rank() != root) return;
    const bool all_have_head = is_lazy() || call.ranks() == 1;
    update =
        history_->list_changes(proposal, all_have_head ? head_->number() : history_->epoch_start());
    if (!is_lazy() && !publication.lend)
      choose_coding(local_, group(), *replicator_->bases, *head_->get(), update);
    if (!is_lazy()) {
      update.extent_sizes =
          group_into_extents(update.packs, update.coded ? 0 : call.fabric().longest_extent);
    }
    manifest = write_manifest(update);
  });
  manifest = call.broadcast(std::move(manifest), root);
  if (manifest.empty()) call.agree();  // The root has failed, so this throws.
  call.attempt([&] {
    if (call.rank() != root) update = history_->read_manifest(manifest, *head_->get());
    if (call.rank() != root && publication.check) publication.check(*update.version);
    if (call.rank() == writer()) history_->check_pins(*update.version, options_.pin_limit);
    if (publication.lend) sources.lent = publication.lend(*update.version);
  });

  SyncReport report{0, update.arrays, update.bytes, {}};
  if (is_lazy() && !publication.lend) {
    call.agree();
  } else {
    const Clock::time_point start = Clock::now();
    report.transports = push_update(local_, call, update, sources, is_lazy());
    if (update.bytes == 0) report.transports.clear();
    update.bases.clear();
    // A load would time its files too.
    if (call.rank() == root && !publication.find_readers) {
      call.fabric().push_transport.note_push(update.coded, update.bytes,
                                             in_seconds(Clock::now() - start));
    }
  }
  if (is_lazy() && call.rank() != root) {
    local_.traffic().unfetched_bytes += update.version->bytes_written_since(*head_->get());
    for (const auto& [pack, arrays] : sources.lent.by_pack)
      local_.traffic().unfetched_bytes -= static_cast<std::int64_t>(pack->bytes);
  } else if (is_lazy() && publication.lend) {
    take_digests(packs);
  }
  report.version = update.version->number();
  if (!is_lazy()) replicator_->bases->forget_store(key_);
  keeps_bases_ = !is_lazy() && pushes_steps(local_, group());
  writer_ = root;
  history_->hand_over(root, std::move(update.version), publication.owners);
  if (!is_lazy() || publication.lend) tidy_after_push(call, root);
  return report;
}

void StoreState::take_digests(const Packs& packs) const {
  record_digests(*local_.pools, packs,
                 local_.backend().queue(local_.current_device(), Lane::upload));
}

void StoreState::tidy_after_push(Call& call, int root) {
  // Once all have let go of the old version, the next one can take its place and not a third.
  if (call.fabric().hosts.topology.any_shared()) call.agree();
  const int holder = call.fabric().hosts.topology.holder(call.rank(), root);
  // A former holder has no more use for its cache. A lazy store lets go of a version only once
  // every reader has reported the next.
  if (std::exchange(holder_, holder) == call.rank()) purges_due_ = is_lazy() ? 3 : 1;
  if (holder == call.rank() || purges_due_ == 0) return;
  --purges_due_;
  local_.pools->host_replicas().purge();
}

void StoreState::hand_over(Call& call, int rank) {
  call.attempt([&] {
    refuse_if_follower();
    call.require_rank(rank, "writer");
  });
  sync(call);
  writer_ = rank;
  history_->hand_over(rank, nullptr);
}

}  // namespace repliq::detail
