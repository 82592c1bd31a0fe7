#include "net/tcp/join.hpp"

#include <algorithm>

#include "core/random.hpp"
#include "net/tcp/endpoint.hpp"
#include "net/tcp/meeting.hpp"
#include "net/tcp/rendezvous.hpp"

namespace repliq::detail {
namespace {

struct Roster {
  std::vector<Card> cards;
  int rank;
};

Roster read_roster(const std::vector<Message>& gathered, const Card& own) {
  std::vector<Card> cards;
  for (const Message& text : gathered) cards.push_back(decode<Card>(text, largest_hello));
  if (std::ranges::count(cards, own.nonce, &Card::nonce) != 1 || std::ssize(cards) > most_ranks)
    reject(
        "the all-gather must return each rank's bytes once, this rank's included, in the order of "
        "the ranks");
  const auto rank =
      static_cast<int>(std::ranges::find(cards, own.nonce, &Card::nonce) - cards.begin());
  for (int other = 1; other < std::ssize(cards); ++other) {
    if (cards[other].protocol != cards[0].protocol)
      throw Error(ErrorCode::mismatch,
                  describe_protocols(0, cards[0].protocol, other, cards[other].protocol));
  }
  return {std::move(cards), rank};
}

/// A scheduler may publish a host's name only some time after it has started the job.
/// It takes the first of `hosts` that it has a route to.
Binding bind_once_known(const std::vector<std::string>& hosts, StartClock& clock) {
  Binding binding;
  std::string host;
  std::string obstacle;
  std::size_t attempts = 0;
  const auto attempt = [&] {
    try {
      binding = bind_towards(host = hosts[attempts++ % hosts.size()]);
      return true;
    } catch (const std::system_error& error) {
      obstacle = error.code().message();
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      return false;
    }
  };
  clock.wait(attempt,
             [&] { return fmt::format("a route to the host {}: {}", quote(host), obstacle); });
  return binding;
}

/// Listens, and then learns from `all_gather` where the others do.
std::unique_ptr<Endpoint> listen_and_gather(
    const Card& own, std::string_view token, const Binding& binding,
    FunctionRef<std::vector<Message>(const Card&)> all_gather) {
  auto [network, card] = listen_as(own, token, binding);
  Roster roster = read_roster(all_gather(card), card);
  return make_tcp_endpoint(std::move(network), roster.rank, std::move(roster.cards));
}

std::unique_ptr<Endpoint> join_at_address(const Launch& launch, const Card& own,
                                          StartClock& clock) {
  Address::parse(launch.rendezvous);  // Only a job that outlives lost ranks may have several.
  return listen_and_gather(own, launch.token, bind_for_job(launch, clock), [&](const Card& card) {
    std::vector<Message> cards = meet_at_address(launch, card, clock);
    if (cards.empty())
      reject("a job is running at {} already; only a process with `survive` can join it",
             launch.rendezvous);
    return cards;
  });
}

/// A first round settles the token and the network, and a second has the addresses.
std::unique_ptr<Endpoint> join_by_all_gather(const Launch& launch, const AllGather& all_gather,
                                             const Card& own, StartClock& clock) {
  Card first = own;
  if (launch.token.empty())
    first.proposed_token =
        fmt::format("{:016x}{:016x}{:016x}", unique_number(), unique_number(), unique_number());
  const std::vector<Card> cards = read_roster(all_gather(encode(first)), first).cards;
  const auto has_token = [](const Card& card) { return card.proposed_token.empty(); };
  const auto with = std::ranges::find_if(cards, has_token);
  const auto without = std::ranges::find_if_not(cards, has_token);
  if (with != cards.end() && without != cards.end()) {
    fail(ErrorCode::mismatch,
         "rank {} has a token (REPLIQ_TOKEN), and rank {} has none; give it to all or to none",
         with - cards.begin(), without - cards.begin());
  }
  const bool one_node =
      std::ranges::count(cards, own.node_key, &Card::node_key) == std::ssize(cards);
  const std::string guide = one_node ? "127.0.0.1" : launch.master_address;
  const bool is_guided = launch.interface.empty() && !guide.empty();
  Binding binding =
      is_guided ? bind_once_known({guide}, clock) : bind_to_interface(launch.interface);
  // Scripts often leave MASTER_ADDR at localhost, which other nodes cannot reach.
  if (is_guided && !one_node && binding.local.is_loopback()) binding = bind_to_interface("");
  return listen_and_gather(own, launch.token.empty() ? cards[0].proposed_token : launch.token,
                           binding, [&](const Card& card) { return all_gather(encode(card)); });
}

}  // namespace

Listening listen_as(Card own, std::string_view token, const Binding& binding) {
  auto network = std::make_unique<Network>(token);
  own.address = binding.advertised;
  own.port = network->listen(binding.local, 0);
  return {std::move(network), std::move(own)};
}

Binding bind_for_job(const Launch& launch, StartClock& clock) {
  if (!launch.interface.empty()) return bind_to_interface(launch.interface);
  std::vector<std::string> hosts;
  for (const Address& address : parse_addresses(launch.rendezvous)) hosts.push_back(address.host);
  return bind_once_known(hosts, clock);
}

std::vector<Message> meet_at_address(const Launch& launch, const Card& own, StartClock& clock) {
  const Address address = parse_addresses(launch.rendezvous).front();
  return launch.rank == 0
             ? host_rendezvous(launch, address, bind_once_known({address.host}, clock).local, own,
                               clock)
             : attend_rendezvous(launch, address, own, clock);
}

std::unique_ptr<Endpoint> join_over_tcp(const Launch& launch, const Options& options,
                                        std::optional<std::uint32_t> protocol) {
  const Card own = introduce_this_process(protocol.value_or(protocol_version));
  StartClock clock(launch, options);
  return options.all_gather ? join_by_all_gather(launch, options.all_gather, own, clock)
                            : join_at_address(launch, own, clock);
}

}  // namespace repliq::detail
