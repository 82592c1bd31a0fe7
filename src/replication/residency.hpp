#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <repliq/report.hpp>

#include "replication/fetch/order.hpp"
#include "replication/replicator.hpp"

// Getting the arrays of a version onto this rank's devices, or into its host memory.
namespace repliq::detail {

/// Throws if there is no such array.
Revisions revisions_of(const Version& version, std::span<const std::string> names);

/// Starts copies from this rank's other devices, and fetches. Null if it needs none of the latter.
std::shared_ptr<FetchOrder> order_replicas(const Replicator& replicator, const VersionRef& version,
                                           const Revisions& revisions,
                                           const std::vector<std::size_t>& replicas, bool urgent);
/// Starts fetching into host memory the arrays that this rank has nowhere.
std::shared_ptr<FetchOrder> order_absent(const Replicator& replicator, const VersionRef& version);
void wait_for_order(const Replicator& replicator, const std::shared_ptr<FetchOrder>& order);
/// The same inside a collective call, whose deadline it puts off.
void wait_for_order(const Replicator& replicator, const std::shared_ptr<FetchOrder>& order,
                    Call& call);

/// Collective, on a version that every rank has. Puts the arrays on every device of the job. It
/// starts with an agreement.
SyncReport make_resident_everywhere(const Replicator& replicator, Call& call,
                                    const VersionRef& version, const Revisions& revisions);

}  // namespace repliq::detail
