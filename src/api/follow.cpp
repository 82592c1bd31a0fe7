#include <utility>

#include <unistd.h>

#include <repliq/follower.hpp>

#include "api/access.hpp"
#include "api/context_state.hpp"
#include "core/launch.hpp"
#include "replication/follow/follower_service.hpp"
#include "replication/follow/publisher.hpp"
#include "replication/follow/status.hpp"
#include "replication/store_state.hpp"

namespace repliq {

using detail::quote;
using detail::reject;

std::string Store::serve(std::string_view address, const ServeOptions& options) {
  state_->group().require_open("serve");
  if (mode() != Sync::lazy)
    reject("cannot serve store {}: only a lazy store can be followed", quote(name()));
  if (options.lease < std::chrono::milliseconds(100) || options.lease > std::chrono::hours(24))
    reject("a lease of {} s is not between 0.1 s and a day",
           static_cast<double>(options.lease.count()) / 1e3);
  const std::string token =
      detail::require_token(options.token ? options.token : context_->token,
                            "serving a store needs a token, which admits its followers");
  const std::shared_ptr<detail::Publisher> publisher = state_->serve(address, token, options);
  if (!publisher) return std::string(address);
  context_->attach(publisher);
  return publisher->address();
}

void Store::stop_serving() noexcept { state_->stop_serving(); }

ServerStatus Store::status() const {
  state_->group().refuse_if_forked("a request for the status");
  const std::shared_ptr<detail::Publisher> publisher = state_->publisher();
  if (!publisher) reject("this rank does not serve store {}", quote(name()));
  return publisher->status();
}

ServerStatus ask_status(std::string_view address, const std::optional<std::string>& token,
                        std::chrono::milliseconds timeout) {
  return detail::read_status(detail::ask_for_status(
      address, detail::require_token(token, "asking for a status needs the server's token"),
      timeout));
}

Follower::Follower(Store store, std::shared_ptr<Context> context,
                   std::shared_ptr<detail::FollowerService> service)
    : Store(std::move(store)), shared_context_(std::move(context)), service_(std::move(service)) {}

ConnectionStatus Follower::connection() const { return service_->connection(); }

Follower follow(std::string_view address, const Options& options,
                const FollowOptions& follow_options) {
  using namespace detail;
  const std::string token = require_token(options.token, "a follower needs its server's token");
  if (follow_options.name.size() > longest_follower_name)
    reject("a follower's name is longer than {} bytes", longest_follower_name);
  const std::chrono::milliseconds timeout = start_timeout_of(options);
  Options own = options;
  own.alone = true;
  const auto state = std::make_shared<ContextState>(std::nullopt, own, true);

  // Snapshots and pulls hold the replicator, and through it keep the context open.
  struct Parts {
    std::shared_ptr<Context> context;
    Replicator replicator;
  };
  // NOLINTNEXTLINE(modernize-make-shared): a replicator cannot move.
  const std::shared_ptr<Parts> parts(
      new Parts{Access::context(state), {state->local, state->group}});
  FollowOptions named = follow_options;
  if (named.name.empty())
    named.name = fmt::format("{}:{}", state->group->peers().host_name(0), getpid());
  const auto service = std::make_shared<FollowerService>(
      *state->local, *state->group, parts->replicator.bases, std::string(address), token, named);
  state->attach(service);
  parts->replicator.service = service;
  parts->replicator.follows = true;

  auto store = std::make_shared<StoreState>(std::shared_ptr<Replicator>(parts, &parts->replicator),
                                            service->wait_for_server(timeout));
  service->wait_for_first_version(timeout);
  return Access::follower(parts->context, std::move(store), service);
}

}  // namespace repliq
