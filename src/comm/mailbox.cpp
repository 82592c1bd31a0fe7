#include "comm/mailbox.hpp"

#include <climits>
#include <utility>

#include "comm/mpi_library.hpp"

namespace repliq::detail {

void Mailbox::send(int to, Message letter) {
  if (letter.size() > INT_MAX) fail(ErrorCode::transport, "a control message is larger than 2 GiB");
  const auto text = std::make_shared<Message>(std::move(letter));
  track(channel_.send(std::as_bytes(std::span(*text)), to, Tag::letter), text);
  ++balance_;
}

void Mailbox::send_parcel(int to, std::span<const std::byte> bytes,
                          std::shared_ptr<const void> memory) {
  const auto busy = std::make_shared<std::pair<Meter::Use, std::shared_ptr<const void>>>(
      traffic_.mpi, std::move(memory));
  track(channel_.send(bytes, to, Tag::parcel), busy);
  traffic_.mpi.count({.transfers = 1, .bytes_sent = bytes.size()});
}

std::shared_ptr<const Mailbox::Passage> Mailbox::receive_parcel(
    int from, std::span<std::byte> bytes, std::shared_ptr<const void> memory) {
  traffic_.mpi.count({.bytes_received = bytes.size()});
  return track(channel_.receive(bytes, from, Tag::parcel), std::move(memory));
}

std::shared_ptr<const Mailbox::Passage> Mailbox::track(Request request,
                                                       std::shared_ptr<const void> memory) {
  requests_.push_back(*request.out());
  return passages_.emplace_back(std::make_shared<Passage>(Passage{std::move(memory)}));
}

bool Mailbox::begin_receiving() {
  int found = 0;
  MPI_Message handle = MPI_MESSAGE_NULL;
  MPI_Status status;
  check_mpi(MPI_Improbe(MPI_ANY_SOURCE, static_cast<int>(Tag::letter), channel_.handle(), &found,
                        &handle, &status),
            "MPI_Improbe");
  if (found == 0) return false;
  int bytes = 0;
  MPI_Get_count(&status, MPI_BYTE, &bytes);
  const auto text = std::make_shared<Message>(bytes, '\0');
  Request request;
  check_mpi(MPI_Imrecv(text->data(), bytes, MPI_BYTE, &handle, request.out()), "MPI_Imrecv");
  incoming_[status.MPI_SOURCE].push_back({text, track(request, text)});
  return true;
}

bool Mailbox::advance() {
  // A probe that finds nothing may have fetched a letter for the next to find.
  for (int misses = 0; misses < 2;) misses += begin_receiving() ? 0 : 1;
  if (requests_.empty()) return false;

  int count = 0;
  finished_.resize(requests_.size());
  check_mpi(MPI_Testsome(static_cast<int>(requests_.size()), requests_.data(), &count,
                         finished_.data(), MPI_STATUSES_IGNORE),
            "an MPI transfer");
  for (int i = 0; i < count; ++i) *passages_[finished_[i]] = {nullptr, true};
  std::erase(requests_, MPI_REQUEST_NULL);
  std::erase_if(passages_, [](const auto& passage) { return passage->done; });
  return count > 0;
}

std::vector<Mailbox::Letter> Mailbox::take_letters() {
  std::vector<Letter> letters;
  for (auto& [from, queue] : incoming_) {
    for (; !queue.empty() && queue.front().passage->done; queue.pop_front()) {
      letters.push_back({from, std::move(*queue.front().text)});
    }
  }
  std::erase_if(incoming_, [](const auto& entry) { return entry.second.empty(); });
  balance_ -= std::ssize(letters);
  return letters;
}

}  // namespace repliq::detail
