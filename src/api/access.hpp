#pragma once

#include <memory>

#include <repliq/average.hpp>
#include <repliq/context.hpp>
#include <repliq/follower.hpp>
#include <repliq/interop.hpp>
#include <repliq/multicast.hpp>
#include <repliq/snapshot.hpp>
#include <repliq/store.hpp>

namespace repliq::detail {

/// The library's side of its public handles.
struct Access {
  static const std::shared_ptr<ContextState>& state(const Context& context) {
    return context.state_;
  }
  static const auto& event(const Mark& mark) { return mark.event_; }

  static const std::shared_ptr<Replicator>& replicator(const Snapshot& snapshot) {
    return snapshot.replicator_;
  }
  static const std::shared_ptr<const Version>& version(const Snapshot& snapshot) {
    return snapshot.version_;
  }
  static Snapshot snapshot(std::shared_ptr<Replicator> replicator,
                           std::shared_ptr<const Version> version) {
    return {std::move(replicator), std::move(version)};
  }
  static std::shared_ptr<Context> context(std::shared_ptr<ContextState> state) {
    return std::shared_ptr<Context>(new Context(std::move(state)));
  }
  static Follower follower(const std::shared_ptr<Context>& context,
                           std::shared_ptr<StoreState> store,
                           std::shared_ptr<FollowerService> service) {
    return {{context->state_, std::move(store)}, context, std::move(service)};
  }
  static StoreState& state(const Store& store) { return *store.state_; }
  static const std::shared_ptr<ContextState>& context(const WorkingCopy& copy) {
    return copy.context_;
  }
  static Reduction reduction(std::shared_ptr<Reductions> running) {
    return Reduction(std::move(running));
  }
  static Multicast multicast(std::shared_ptr<MulticastState> state) {
    return Multicast(std::move(state));
  }
};

}  // namespace repliq::detail
