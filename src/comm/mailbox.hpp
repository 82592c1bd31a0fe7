#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "comm/channel.hpp"
#include "comm/transport.hpp"
#include "core/wire.hpp"

namespace repliq::detail {

/// Messages outside any collective call, for one thread. Nothing here waits for another rank.
/// Letters from one rank arrive in order, and so do parcels, whose arrival the receiver arranges.
class Mailbox {
 public:
  struct Letter {
    int from;
    Message text;
  };
  /// A message on its way, and what keeps its memory.
  struct Passage {
    std::shared_ptr<const void> memory;
    bool done = false;
  };

  Mailbox(const Channel& channel, Traffic& traffic) : channel_(channel), traffic_(traffic) {}

  void send(int to, Message letter);
  void send_parcel(int to, std::span<const std::byte> bytes, std::shared_ptr<const void> memory);
  std::shared_ptr<const Passage> receive_parcel(int from, std::span<std::byte> bytes,
                                                std::shared_ptr<const void> memory);

  /// Drives MPI, and says whether any message finished.
  bool advance();
  std::vector<Letter> take_letters();

  /// Letters sent less letters taken. Over all ranks that is the number on their way.
  std::int64_t balance() const noexcept { return balance_; }
  bool quiet() const noexcept { return requests_.empty(); }

 private:
  struct Incoming {
    std::shared_ptr<Message> text;
    std::shared_ptr<const Passage> passage;
  };

  std::shared_ptr<const Passage> track(Request request, std::shared_ptr<const void> memory);
  bool begin_receiving();

  const Channel& channel_;
  Traffic& traffic_;
  std::vector<MPI_Request> requests_;
  std::vector<std::shared_ptr<Passage>> passages_;
  std::vector<int> finished_;
  std::map<int, std::deque<Incoming>> incoming_;
  std::int64_t balance_ = 0;
};

}  // namespace repliq::detail
