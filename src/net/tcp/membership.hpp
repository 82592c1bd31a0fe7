#pragma once

#include "net/membership/membership.hpp"
#include "net/membership/view.hpp"
#include "net/tcp/meeting.hpp"

namespace repliq::detail {

/// Its heartbeats use `listening`. It is an applicant's, unless `known` has this process.
std::shared_ptr<Membership> make_tcp_membership(const Launch& launch, const Options& options,
                                                const Binding& binding, Listening listening,
                                                View known);

}  // namespace repliq::detail
