#include "net/mailbox.hpp"

#include <utility>

#include "core/abandon.hpp"

namespace repliq::detail {

Mailbox::~Mailbox() {
  if (receipts_.empty() || endpoint_.has_let_go()) return;
  for (auto& receipt : receipts_) abandon(std::move(receipt));
}

void Mailbox::send(int to, Message message) {
  if (message.size() > largest_send)
    fail(ErrorCode::transport, "a control message is larger than 2 GiB");
  const auto text = std::make_shared<Message>(std::move(message));
  track(endpoint_.send(std::as_bytes(std::span(*text)), to, tag_), text);
  ++balance_;
}

void Mailbox::send_to_others(const Message& message) {
  for (int rank = 0; rank < endpoint_.peers().ranks(); ++rank) {
    if (rank != endpoint_.peers().rank()) send(rank, message);
  }
}

std::shared_ptr<const Mailbox::Receipt> Mailbox::track(Request request,
                                                       std::shared_ptr<const void> memory) {
  requests_.push_back(request);
  return receipts_.emplace_back(std::make_shared<Receipt>(Receipt{std::move(memory)}));
}

bool Mailbox::advance() {
  while (const std::optional<Endpoint::Incoming> message = endpoint_.next_message(tag_))
    incoming_[message->from].push_back({message->text, track(message->request, message->text)});
  endpoint_.poll(requests_);
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    if (requests_[i].finished()) *receipts_[i] = {nullptr, true};
  }
  std::erase_if(receipts_, [](const auto& receipt) { return receipt->done; });
  return std::erase_if(requests_, std::mem_fn(&Request::finished)) > 0;
}

std::optional<Mailbox::Received> Mailbox::take() {
  for (auto entry = incoming_.begin(); entry != incoming_.end();) {
    auto& [from, queue] = *entry;
    if (queue.empty() || !queue.front().receipt->done) {
      entry = queue.empty() ? incoming_.erase(entry) : std::next(entry);
      continue;
    }
    Message text = std::move(*queue.front().text);
    queue.pop_front();
    --balance_;
    return Received{from, std::move(text)};
  }
  return std::nullopt;
}

}  // namespace repliq::detail
