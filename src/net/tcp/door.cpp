#include "net/tcp/door.hpp"

#include <asio/steady_timer.hpp>

namespace repliq::detail {

using asio::awaitable;
using namespace std::chrono_literals;

Door::Door(std::string_view token, std::vector<Address> addresses, std::function<Roster()> roster)
    : network_(token), addresses_(std::move(addresses)), roster_(std::move(roster)) {
  start(true);
}

Door::Door(std::string_view token, std::vector<Address> addresses, bool listens)
    : network_(token), addresses_(std::move(addresses)) {
  start(listens);
}

void Door::start(bool listens) {
  if (listens) network_.spawn(keep_listening());
  for (const Address& address : addresses_) network_.spawn(keep_calling(address, listens));
}

std::vector<Message> Door::found() const {
  const std::lock_guard lock(mutex_);
  if (error_ && found_.empty()) std::rethrow_exception(error_);
  return found_;
}

void Door::note_found(std::vector<Message> cards, std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!cards.empty()) found_ = std::move(cards);
  if (error) error_ = std::move(error);
}

void Door::try_to_listen() {
  for (const Address& address : addresses_) {
    try {
      const Binding binding = bind_towards(address.host);
      if (!binding.is_own) continue;
      network_.listen(binding.local, address.port);
      network_.accept([this](ConnectionRef connection, Hello hello) {
        return answer(std::move(connection), std::move(hello));
      });
      held_ = &address;
      return;
    } catch (const std::exception&) {
      // Another process listens there, or the name is unknown for now.
    }
  }
}

awaitable<void> Door::keep_listening() {
  while (!roster_ || !roster_().cards.empty()) {
    if (held_ == nullptr) try_to_listen();
    co_await network_.sleep(250ms);
  }
  network_.stop_listening();
}

awaitable<Reply> Door::ask(Address address, Hello hello) {
  // Whoever listens there may be frozen, or the host may be gone.
  const auto socket = std::make_shared<asio::ip::tcp::socket>(network_.io());
  const auto connection = std::make_shared<ConnectionRef>();
  asio::steady_timer patience(network_.io(), 2s);
  patience.async_wait([socket, connection](std::error_code ignored) {
    ignored = socket->close(ignored);
    if (*connection) (*connection)->shut_down();
  });
  awaitable<void> connecting = network_.connect(socket.get(), address);
  co_await std::move(connecting);
  *connection = network_.adopt(std::move(*socket), false);
  awaitable<Reply> greeting = Network::greet(*connection, address, hello);
  co_return co_await std::move(greeting);
}

awaitable<void> Door::keep_calling(Address address, bool repeats) {
  for (;;) {
    Hello hello;
    hello.protocol = protocol_version;
    hello.purpose = roster_ ? Purpose::offer : Purpose::seek;
    Roster roster = roster_ ? roster_() : Roster{};
    hello.card = roster.is_first ? roster.cards.front() : Message();
    const bool is_held = held_ != nullptr && held_->to_string() == address.to_string();
    try {
      if (!is_held && (!roster_ || roster.is_first)) {
        awaitable<Reply> asking = ask(address, hello);
        Reply reply = co_await std::move(asking);
        if (reply.verdict == Verdict::refused) throw Error(ErrorCode::mismatch, reply.text);
        note_found(std::move(reply.cards));
      }
    } catch (const Error& error) {
      if (error.code() == ErrorCode::mismatch) note_found({}, std::current_exception());
    } catch (const std::system_error&) {
      // Nobody listens there.
    }
    if (!repeats) break;
    co_await network_.sleep(roster_ ? 250ms : 100ms);
  }
  --callers_;
}

awaitable<void> Door::answer(ConnectionRef connection, Hello hello) {
  Reply reply;
  reply.verdict = Verdict::busy;
  const bool is_newcomer = hello.purpose == Purpose::join || hello.purpose == Purpose::seek;
  if (hello.protocol != protocol_version) {
    reply.verdict = Verdict::refused;
    reply.text = fmt::format(
        "the job speaks version {} of repliq's protocol, and this process version {}; install one "
        "release everywhere",
        protocol_version, hello.protocol);
  } else if (roster_ && is_newcomer) {
    reply.cards = roster_().cards;
    if (!reply.cards.empty()) reply.verdict = Verdict::running;
  } else if (!roster_ && hello.purpose == Purpose::offer) {
    note_found({hello.card});
  }
  // One that has come to start a job calls again after a hang-up.
  if (hello.purpose == Purpose::join && reply.verdict == Verdict::busy) co_return;
  awaitable<void> replying = connection->write_frame(encode(reply));
  co_await std::move(replying);
}

}  // namespace repliq::detail
