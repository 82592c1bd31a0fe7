#include <algorithm>
#include <utility>

#include "core/units.hpp"
#include "group/call.hpp"

namespace repliq::detail {

// A call's exchanges, built on sends and receives alone, so that they are the same on every
// endpoint. Each takes about log2(ranks) rounds.

namespace {

std::size_t checked_size(std::size_t bytes, std::size_t limit = largest_send) {
  if (bytes > limit)
    fail(ErrorCode::transport, "a control message is larger than {}", format_size(limit));
  return bytes;
}

template <class T>
std::span<std::byte> bytes_in(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

}  // namespace

void Call::run_rounds(std::string_view what, FunctionRef<bool(Round&)> start_round) {
  Round round{};
  if (!start_round(round)) return;
  wait(what, [&] {
    // A test that fails may itself have yielded the core, so a pause right after it would be lost.
    for (int misses = 0; misses < 4;) {
      if (!std::ranges::all_of(round, &Request::test)) {
        ++misses;
      } else if (!start_round(round)) {
        return true;
      }
    }
    return false;
  });
}

void Call::finish(Request request, std::string_view what) {
  wait(what, [&] { return request.test(); });
}

/// By dissemination, which suits any number of ranks, as a maximum may count a value twice.
void Call::reduce_votes() {
  auto& own = group_.votes_->front();
  auto& incoming = group_.votes_->back() = own;
  int distance = 1;
  run_rounds("the other ranks", [&](Round& round) {
    std::ranges::transform(own, incoming, own.begin(), std::ranges::max);
    if (distance >= ranks()) return false;
    round = {endpoint().receive(bytes_in(incoming), (rank() + ranks() - distance) % ranks(), tag()),
             endpoint().send(bytes_in(own), (rank() + distance) % ranks(), tag())};
    distance *= 2;
    return true;
  });
}

/// Down a binomial tree: in each round, every rank that has the bytes passes them to one more.
void Call::broadcast_in_place(std::span<std::byte> bytes, int root) {
  const int position = (rank() + ranks() - root) % ranks();
  int reached = 1;
  run_rounds("the list of changes", [&](Round& round) {
    if (reached >= ranks()) return false;
    if (position < reached && position + reached < ranks()) {
      round = {endpoint().send(bytes, (rank() + reached) % ranks(), tag())};
    } else if (position >= reached && position < 2 * reached) {
      round = {endpoint().receive(bytes, (rank() + ranks() - reached) % ranks(), tag())};
    }
    reached *= 2;
    return true;
  });
}

Message Call::broadcast(Message message, int root) {
  if (ranks() == 1) return message;
  std::size_t& size = kept(message.size());
  broadcast_in_place(bytes_in(size), root);
  Message& buffer = kept(std::move(message));
  buffer.resize(checked_size(size, 16 * gib));
  for (std::size_t at = 0; at < size; at += gib)
    broadcast_in_place(
        std::as_writable_bytes(std::span(buffer).subspan(at, std::min(gib, size - at))), root);
  return std::move(buffer);
}

/// Bruck's algorithm: a rank has the parts of a run of ranks that starts with its own, and each
/// round doubles that run.
void Call::all_gather_in_place(void* all, std::span<const std::size_t> starts) {
  checked_size(starts.back());
  // A run that goes past the last rank has a second piece, at the start.
  const auto pieces_of = [&](int first, int count) {
    const auto piece = [&](int from, int to) {
      return std::span(static_cast<std::byte*>(all) + starts[from], starts[to] - starts[from]);
    };
    return std::array{piece(first, std::min(first + count, ranks())),
                      piece(0, std::max(first + count - ranks(), 0))};
  };
  int gathered = 1;
  run_rounds("the other ranks", [&](Round& round) {
    if (gathered >= ranks()) return false;
    const int count = std::min(gathered, ranks() - gathered);
    const int ahead = (rank() + gathered) % ranks();
    const int behind = (rank() + ranks() - gathered) % ranks();
    Request* request = round.data();
    for (const std::span<std::byte> piece : pieces_of(ahead, count)) {
      if (!piece.empty()) *request++ = endpoint().receive(piece, ahead, tag());
    }
    for (const std::span<std::byte> piece : pieces_of(rank(), count)) {
      if (!piece.empty()) *request++ = endpoint().send(piece, behind, tag());
    }
    gathered *= 2;
    return true;
  });
}

std::vector<Message> Call::all_gather(const Message& message) {
  std::vector<std::size_t>& sizes = kept(std::vector<std::size_t>(ranks(), message.size()));
  std::vector<std::size_t> starts(ranks() + 1);
  for (int rank = 0; rank <= ranks(); ++rank) starts[rank] = rank * sizeof(std::size_t);
  all_gather_in_place(sizes.data(), starts);

  for (int rank = 0; rank < ranks(); ++rank)
    starts[rank + 1] = starts[rank] + checked_size(sizes[rank]);
  Message& all = kept(Message(checked_size(starts.back()), '\0'));
  message.copy(all.data() + starts[rank()], message.size());
  all_gather_in_place(all.data(), starts);

  std::vector<Message> messages;
  for (int rank = 0; rank < ranks(); ++rank)
    messages.push_back(all.substr(starts[rank], sizes[rank]));
  return messages;
}

void Call::send(Message message, std::span<const int> to) {
  std::size_t& size = kept(checked_size(message.size()));
  const Message& body = kept(std::move(message));
  std::vector<Request> requests;
  for (const int rank : to) {
    requests.push_back(endpoint().send(bytes_in(size), rank, tag()));
    requests.push_back(endpoint().send(std::as_bytes(std::span(body)), rank, tag()));
  }
  for (const Request& request : requests) finish(request, "the other ranks of its node");
}

Message Call::receive(int from) {
  const std::string what = fmt::format("rank {}", from);
  std::size_t& size = kept<std::size_t>(0);
  finish(endpoint().receive(bytes_in(size), from, tag()), what);
  Message& body = kept(Message(checked_size(size), '\0'));
  finish(endpoint().receive(std::as_writable_bytes(std::span(body)), from, tag()), what);
  return std::move(body);
}

}  // namespace repliq::detail
