#include "comm/notices.hpp"

#include "comm/mpi_library.hpp"
#include "core/abandon.hpp"
#include "core/backoff.hpp"

namespace repliq::detail {
namespace {

// Short enough to be sent eagerly, so that receiving one never waits for its sender.
constexpr std::size_t longest_text = 2000;

}  // namespace

Notices::~Notices() {
  if (!outgoing_.empty()) abandon(std::make_shared<std::list<Outgoing>>(std::move(outgoing_)));
}

void Notices::send(const Notice& notice, int to) {
  MessageWriter writer;
  writer.put(channel_.id()).put(notice.kind).put(notice.call).put(notice.idle.count());
  writer.put(notice.code).put_text(std::string_view(notice.text).substr(0, longest_text));
  Outgoing& outgoing = outgoing_.emplace_back(Outgoing{writer.take(), {}});
  outgoing.request = channel_.send(std::as_bytes(std::span(outgoing.message)), to, tag_);
}

void Notices::send_to_others(const Notice& notice) {
  for (int rank = 0; rank < channel_.ranks(); ++rank) {
    if (rank != channel_.rank()) send(notice, rank);
  }
}

void Notices::report(const FatalError& failure) {
  send_to_others({.kind = Notice::Kind::fatal, .code = failure.code(), .text = failure.what()});
  const Clock::time_point start = Clock::now();
  while (!flushed() && Clock::now() - start < std::chrono::milliseconds(200)) {
    back_off(Clock::now() - start);
  }
}

std::optional<Notice> Notices::poll() {
  flushed();
  // A probe may only then fetch what arrived while this rank was busy, so one miss proves nothing.
  for (int misses = 0; misses < 2;) {
    int found = 0;
    MPI_Message handle = MPI_MESSAGE_NULL;
    MPI_Status status;
    check_mpi(MPI_Improbe(MPI_ANY_SOURCE, static_cast<int>(tag_), channel_.handle(), &found,
                          &handle, &status),
              "MPI_Improbe");
    if (found == 0) {
      ++misses;
      continue;
    }
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Message message(bytes, '\0');
    check_mpi(MPI_Mrecv(message.data(), bytes, MPI_BYTE, &handle, MPI_STATUS_IGNORE), "MPI_Mrecv");

    // MPI may deliver a late notice for a freed communicator to the one that took its place.
    MessageReader reader(message);
    if (reader.get<std::uint64_t>() != channel_.id()) continue;
    return Notice{.kind = reader.get<Notice::Kind>(),
                  .call = reader.get<std::uint64_t>(),
                  .idle = std::chrono::milliseconds(reader.get<std::chrono::milliseconds::rep>()),
                  .code = reader.get<ErrorCode>(),
                  .text = std::string(reader.get_text()),
                  .sender = status.MPI_SOURCE};
  }
  return std::nullopt;
}

bool Notices::flushed() {
  outgoing_.remove_if([](Outgoing& outgoing) { return outgoing.request.test(); });
  return outgoing_.empty();
}

}  // namespace repliq::detail
