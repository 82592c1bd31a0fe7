#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "net/endpoint.hpp"

namespace repliq::detail {

/// Sends and receives the messages of one tag, outside the order of collective calls, and keeps
/// their memory while they travel. One thread at a time uses it, and never waits for a peer in it.
class Mailbox {
 public:
  struct Received {
    int from;
    Message text;
  };
  /// Follows one transfer, and keeps its memory until it is done.
  struct Receipt {
    std::shared_ptr<const void> memory;
    bool done = false;
  };

  Mailbox(Endpoint& endpoint, Tag tag) : endpoint_(endpoint), tag_(tag) {}
  /// Never frees the memory of a transfer that is still in flight.
  ~Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  void send(int to, Message message);
  void send_to_others(const Message& message);
  /// Follows a transfer of payload along with the messages.
  std::shared_ptr<const Receipt> track(Request request, std::shared_ptr<const void> memory);

  /// Drives the transfers, and says whether any finished.
  bool advance();
  /// The next message that advance has received. Those from one rank come in order.
  std::optional<Received> take();

  /// Messages sent less messages taken. Over all ranks that is the number on their way.
  std::int64_t balance() const noexcept { return balance_; }
  /// Whether no transfer is in flight.
  bool quiet() const noexcept { return requests_.empty(); }

 private:
  struct Incoming {
    std::shared_ptr<Message> text;
    std::shared_ptr<const Receipt> receipt;
  };

  Endpoint& endpoint_;
  Tag tag_;
  std::vector<Request> requests_;
  /// For each request.
  std::vector<std::shared_ptr<Receipt>> receipts_;
  std::map<int, std::deque<Incoming>> incoming_;
  std::int64_t balance_ = 0;
};

}  // namespace repliq::detail
