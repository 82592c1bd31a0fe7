#pragma once

#include <memory>

#include <repliq/average.hpp>
#include <repliq/context.hpp>
#include <repliq/snapshot.hpp>
#include <repliq/store.hpp>

namespace repliq::detail {

/// The library's side of its public handles.
struct Access {
  static const std::shared_ptr<Runtime>& runtime(const Context& context) {
    return context.runtime_;
  }
  static std::shared_ptr<Context> context(std::shared_ptr<Runtime> runtime) {
    return std::shared_ptr<Context>(new Context(std::move(runtime)));
  }
  static Runtime& runtime(const Snapshot& snapshot) { return *snapshot.runtime_; }
  static const std::shared_ptr<const Version>& version(const Snapshot& snapshot) {
    return snapshot.version_;
  }
  static Snapshot snapshot(std::shared_ptr<Runtime> runtime,
                           std::shared_ptr<const Version> version) {
    return {std::move(runtime), std::move(version)};
  }
  static StoreState& state(const Store& store) { return *store.state_; }
  static const std::shared_ptr<WorkingState>& state(const WorkingCopy& copy) { return copy.state_; }
  static Reduction reduction(std::shared_ptr<Reductions> running) {
    return Reduction(std::move(running));
  }
};

}  // namespace repliq::detail
