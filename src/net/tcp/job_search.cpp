// How a process comes by its Membership: it starts a job with others, or finds one that is running.

#include <thread>

#include "net/tcp/door.hpp"
#include "net/tcp/membership.hpp"

namespace repliq::detail {
namespace {

using namespace std::chrono_literals;

View view_of(std::uint64_t epoch, const std::vector<Message>& cards) {
  View view{.epoch = epoch};
  for (const Message& card : cards)
    view.members.push_back({decode<Card>(card, largest_hello).nonce, card});
  return view;
}

/// The cards of a running job's members, or none if `door` gives up.
std::vector<Message> wait_at(const Door& door, StartClock& clock, const Launch& launch) {
  std::vector<Message> cards;
  const auto has_answer = [&] {
    const bool has_given_up = door.has_given_up();
    cards = door.found();
    if (cards.empty() && !has_given_up) std::this_thread::sleep_for(2ms);
    return has_given_up || !cards.empty();
  };
  clock.wait(has_answer, [&] { return "a running job at " + launch.rendezvous; });
  return cards;
}

/// A running job answers within a second, so a long wait would only be for one that has ended.
std::vector<Message> find_running_job(Launch launch, const Options& options) {
  launch.start_timeout = std::min<std::chrono::milliseconds>(launch.start_timeout, 30s);
  StartClock clock(launch, options, "the search for the job");
  return wait_at(Door(launch.token, parse_addresses(launch.rendezvous), true), clock, launch);
}

}  // namespace

std::shared_ptr<Membership> found_job(const Launch& launch, const Options& options) {
  StartClock clock(launch, options);
  const std::vector<Address> addresses = parse_addresses(launch.rendezvous);
  if (launch.is_replacement) {
    find_running_job(launch, options);
    return nullptr;
  }
  const auto is_running = [&] {
    return !wait_at(Door(launch.token, addresses, false), clock, launch).empty();
  };
  if (is_running()) return nullptr;

  const Binding binding = bind_for_job(launch, clock);
  Listening listening = listen_as(introduce_this_process(), launch.token, binding);
  std::vector<Message> cards;
  try {
    cards = meet_at_address(launch, listening.card, clock);
  } catch (const Error& error) {
    // A survivor may have taken the address just now.
    if (error.code() != ErrorCode::transport || !is_running()) throw;
  }
  if (cards.empty()) return nullptr;
  return make_tcp_membership(launch, options, binding, std::move(listening), view_of(1, cards));
}

std::shared_ptr<Membership> apply_to_job(const Launch& launch, const Options& options) {
  StartClock clock(launch, options, "the regroup");
  const std::vector<Message> cards = find_running_job(launch, options);
  const Binding binding = bind_for_job(launch, clock);
  return make_tcp_membership(launch, options, binding,
                             listen_as(introduce_this_process(), launch.token, binding),
                             view_of(0, cards));
}

}  // namespace repliq::detail
