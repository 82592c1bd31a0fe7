// The part of a context that outlives lost ranks.

#include <fstream>

#include "api/context_state.hpp"
#include "net/launchers.hpp"
#include "net/lone_endpoint.hpp"
#include "net/open_endpoint.hpp"
#include "replication/follow/publisher.hpp"

namespace repliq::detail {
namespace {

/// Runs `work` again for as long as ranks are lost in it.
void despite_losses(FunctionRef<void()> work) {
  for (;;) {
    try {
      return work();
    } catch (const FatalError& error) {
      if (error.code() != ErrorCode::rank_lost) throw;
    }
  }
}

/// repliq-run learns from this file whether a process that ends has left a job, or finished it.
/// Lines are appended, since a file that is rewritten is empty for a moment.
void tell_launcher(std::string_view word) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): we never set any.
  const char* path = std::getenv("REPLIQ_SEAT_FILE");
  if (path != nullptr) std::ofstream(path, std::ios::app) << word << '\n';
}

std::string describe_loss(const StoreLoss& loss) {
  const std::string store = "store " + quote(loss.store);
  if (loss.restored_version == loss.newest_version) {
    return fmt::format("{} has lost its writer, and any version after {} that only that rank had",
                       store, loss.newest_version);
  }
  return fmt::format(
      "version {} of {} was lost with the ranks that held it; {}", loss.newest_version, store,
      loss.restored_version > 0
          ? fmt::format("it goes on from version {}", loss.restored_version)
          : "no older one is whole, so some arrays cannot be read until they are set");
}

}  // namespace

void ContextState::start_surviving(std::optional<MPI_Comm> communicator, const Launch& launch,
                                   const Options& options) {
  survival_.emplace(Survival{launch, options});
  if (launch.rendezvous.empty()) {
    const auto several = launch.alone ? std::nullopt : find_launch_of_several();
    if (communicator || launch.uses_tcp || several) {
      reject(
          "`survive` needs ranks that meet at an address, where a replacement can find them, and "
          "not through MPI, torchrun or an all-gather. Start the job with repliq-run --survive, or "
          "set REPLIQ_RENDEZVOUS=HOST:PORT, RANK, WORLD_SIZE and REPLIQ_TOKEN");
    }
    return join(std::make_unique<LoneEndpoint>(), options);
  }
  if (communicator) reject("give a communicator or `rendezvous`, not both");
  if (const std::optional<std::string> killer = find_launcher_that_ends_all())
    reject("`survive` cannot hold here: {}. Start the job with repliq-run --survive", *killer);

  survival_->membership = found_job(launch, options);
  despite_losses([&] {
    survival_->is_newcomer = !survival_->membership || survival_->membership->is_out();
    join(survival_->is_newcomer ? std::make_unique<LoneEndpoint>()
                                : survival_->membership->next_endpoint(),
         options);
  });
  if (survival_->is_newcomer) group->set_outsider();
  tell_launcher(survival_->is_newcomer ? "waiting" : "member");
}

void ContextState::add_store(const std::shared_ptr<StoreState>& store) {
  if (survival_) survival_->stores.add(store);
}

Regrouping ContextState::regroup() {
  group->refuse_if_forked("a regroup");
  group->refuse_if_started("a regroup");
  if (!survival_) reject("cannot regroup: the context was made without `survive`");
  if (!local->memory) reject("cannot regroup: the context has been closed");
  if (survival_->launch.rendezvous.empty()) return {};

  Regrouping report;
  despite_losses([&] { report.newcomers = enter_next_group(); });
  for (const auto& store : survival_->stores.alive()) {
    if (const auto publisher = store->resume_serving()) attach(publisher);
  }
  // Only here does no other thread use the memory that comes back.
  auto& quarantines = survival_->quarantines;
  for (auto each = quarantines.begin(); std::next(each) != quarantines.end();)
    each = each->is_over() ? quarantines.erase(each) : std::next(each);
  report.stores = std::exchange(survival_->losses, {});
  for (const StoreLoss& loss : report.stores) {
    const bool is_certain = loss.restored_version != loss.newest_version;
    group->log().write(is_certain ? LogLevel::error : LogLevel::warn, describe_loss(loss));
  }
  return report;
}

std::vector<Message> ContextState::ask_members(const Message& question) {
  group->refuse_if_forked("a question to the members");
  if (!survival_ || survival_->membership || !group->is_outsider())
    reject("cannot ask the members: only a newcomer can, before its first regroup");
  std::vector<Message> answers;
  despite_losses([&] {
    survival_->application = apply_to_job(survival_->launch, survival_->options);
    answers = survival_->application->ask_members(question);
  });
  return answers;
}

Membership* ContextState::membership() const {
  group->refuse_if_forked("a talk with newcomers");
  return survival_ ? survival_->membership.get() : nullptr;
}

std::vector<int> ContextState::enter_next_group() {
  Survival& own = survival_.value();
  stop_attached();
  leave(*group, replicator, Farewell::regroup, group->timeout());
  if (!own.membership || own.membership->is_out()) {
    if (own.membership) own.membership->leave({ErrorCode::other, {}});
    own.is_newcomer = true;
    tell_launcher("waiting");
    for (const auto& store : own.stores.alive()) store->disown();
    const std::shared_ptr<Membership> asked = std::exchange(own.application, nullptr);
    own.membership = asked && !asked->is_out() ? asked : apply_to_job(own.launch, own.options);
  }
  join(own.membership->next_endpoint(), own.options);
  tell_launcher("member");
  own.has_applicants = false;
  own.stores.rejoin(replicator, own.losses);

  std::vector<int> newcomers;
  group->run("a regroup", [&](Call& call) {
    call.agree();
    const std::vector<Message> all = call.all_gather(own.is_newcomer ? "new" : "");
    for (int rank = 0; rank < call.ranks(); ++rank) {
      if (!all[rank].empty()) newcomers.push_back(rank);
    }
    call.attempt([&] {
      if (std::ssize(newcomers) == call.ranks())
        fail(ErrorCode::not_found, "the job has lost its state: only newcomers are left of it");
    });
    call.agree();
  });
  return newcomers;
}

void ContextState::commit_step() {
  if (!survival_) reject("cannot commit a step: the context was made without `survive`");
  if (group->is_outsider()) reject("cannot commit a step: a newcomer must regroup first");
  Survival& own = *survival_;
  const Tenure* tenure = group->endpoint().tenure();
  try {
    group->synchronize();
    group->run("commit_step", [&](Call& call) {
      // Rank 0 is the one that will propose them.
      const bool has_heard = tenure && call.rank() == 0 && tenure->membership->has_applicants();
      own.has_applicants = call.agree(has_heard ? 1 : 0) != 0;
      if (tenure && !tenure->membership->count_step(tenure->epoch))
        fail(ErrorCode::rank_lost, "the group is ending");
    });
  } catch (const FatalError&) {
    // Another rank may have counted it just before.
    if (tenure == nullptr || tenure->membership->steps() <= own.steps) throw;
  }
  ++own.steps;
  own.is_newcomer = false;
}

void ContextState::abort_step() {
  if (!survival_) reject("cannot abort a step: the context was made without `survive`");
  group->require_open("abort_step");
  if (group->endpoint().tenure() != nullptr)
    group->fail_later(ErrorCode::rank_lost, "a step was aborted");
}

void ContextState::fail_alone(std::string_view cause) {
  const FatalError error(ErrorCode::other, std::string(cause));
  if (survival_ && survival_->membership && !group->is_forked())
    survival_->membership->leave(error);
  group->fail_later(error.code(), error.what());
}

/// A rank that left with the last step half agreed could cost the others their majority.
void ContextState::close_together(Survival& own, bool in_haste) noexcept {
  if (in_haste) fail_alone("the context was closed in haste");
  bool has_lost_first = false;
  for (;;) {
    leave(*group, replicator, Farewell::close, group->timeout());
    const std::optional<FatalError> failure = group->failure();
    if (group->has_wound_up() || !failure || failure->code() != ErrorCode::rank_lost ||
        !own.membership || own.membership->is_out())
      break;
    has_lost_first |= std::ranges::count(failure->ranks(), 0) > 0;
    try {
      enter_next_group();
    } catch (const FatalError& error) {
      if (error.code() != ErrorCode::rank_lost) break;
    } catch (const std::exception&) {
      break;
    }
  }
  if (group->has_wound_up()) {
    if (has_lost_first)
      group->log().error("rank 0 was lost as the job ended, with whatever it was still to do");
    tell_launcher(has_lost_first ? "unfinished" : "finished");
  }
  if (own.membership) own.membership->leave({ErrorCode::other, "the context has been closed"});
  own.application.reset();
  local->has_closed = true;
  own.quarantines.clear();
}

}  // namespace repliq::detail
