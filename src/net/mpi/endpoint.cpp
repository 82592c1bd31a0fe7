#include "net/mpi/endpoint.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "core/abandon.hpp"
#include "core/backoff.hpp"
#include "core/random.hpp"
#include "net/mpi/library.hpp"

namespace repliq::detail {
namespace {

/// All ranks have agreed to close by then, so only one that has just frozen takes longer.
constexpr std::chrono::seconds longest_drain(10);

/// Collective.
Peers learn_peers(MPI_Comm communicator) {
  struct Report {
    std::uint64_t random_id;
    int lowest_rank_of_node;
    std::array<char, MPI_MAX_PROCESSOR_NAME> host_name;
  };
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(communicator, &rank);
  MPI_Comm_size(communicator, &ranks);
  Report own{unique_number(), rank, {}};
  int length = 0;
  MPI_Get_processor_name(own.host_name.data(), &length);

  MPI_Comm node = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node),
            "MPI_Comm_split_type");
  check_mpi(MPI_Bcast(&own.lowest_rank_of_node, 1, MPI_INT, 0, node), "MPI_Bcast");
  MPI_Comm_free(&node);

  std::vector<Report> reports(ranks);
  check_mpi(
      MPI_Allgather(&own, sizeof own, MPI_BYTE, reports.data(), sizeof own, MPI_BYTE, communicator),
      "MPI_Allgather");
  std::vector<Peers::Place> places;
  for (const Report& report : reports)
    places.push_back({std::to_string(report.lowest_rank_of_node), report.host_name.data()});
  return {rank, reports[0].random_id, places};
}

class MpiEndpoint final : public Endpoint {
 public:
  explicit MpiEndpoint(MPI_Comm parent) {
    if (parent == MPI_COMM_NULL) reject("cannot make a context on MPI_COMM_NULL");
    begin_using_mpi();
    check_mpi(MPI_Comm_dup(parent, &communicator_), "MPI_Comm_dup");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    peers_ = learn_peers(communicator_);
    messages_to_ = std::vector<std::atomic<std::uint64_t>>(peers_.ranks());
  }

  const Peers& peers() const noexcept override { return peers_; }
  Meter& meter_in(Traffic& traffic) const noexcept override { return traffic.mpi; }

  Request send(std::span<const std::byte> bytes, int to, Tag tag) override {
    MPI_Request handle = MPI_REQUEST_NULL;
    check_mpi(MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, to,
                        static_cast<int>(tag), communicator_, &handle),
              "MPI_Isend");
    if (carries_messages(tag)) ++messages_to_[to];
    return wrap(handle);
  }

  Request receive(std::span<std::byte> bytes, int from, Tag tag) override {
    MPI_Request handle = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, from,
                        static_cast<int>(tag), communicator_, &handle),
              "MPI_Irecv");
    return wrap(handle);
  }

  std::optional<Incoming> next_message(Tag tag) override {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    // A probe may only then fetch what came while this rank was busy, so one miss proves nothing.
    for (int probes = 0; probes < 2 && found == 0; ++probes) {
      check_mpi(MPI_Improbe(MPI_ANY_SOURCE, static_cast<int>(tag), communicator_, &found, &message,
                            &status),
                "MPI_Improbe");
    }
    if (found == 0) return std::nullopt;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    const auto text = std::make_shared<Message>(bytes, '\0');
    MPI_Request handle = MPI_REQUEST_NULL;
    check_mpi(MPI_Imrecv(text->data(), bytes, MPI_BYTE, &message, &handle), "MPI_Imrecv");
    ++messages_taken_;
    return Incoming{status.MPI_SOURCE, text, wrap(handle)};
  }

  void poll(std::span<Request> requests) override {
    constexpr std::size_t batch = 64;
    std::array<MPI_Request, batch> handles{};
    std::array<int, batch> finished{};
    for (std::size_t size = 0; !requests.empty(); requests = requests.subspan(size)) {
      size = std::min(batch, requests.size());
      std::ranges::transform(requests.first(size), handles.begin(), unwrap);
      int count = 0;
      check_mpi(size == 1 ? MPI_Test(handles.data(), &count, MPI_STATUS_IGNORE)
                          : MPI_Testsome(static_cast<int>(size), handles.data(), &count,
                                         finished.data(), MPI_STATUSES_IGNORE),
                "an MPI transfer");
      for (std::size_t i = 0; i < size; ++i) {
        if (handles[i] == MPI_REQUEST_NULL) requests[i] = {};
      }
    }
  }

  bool allows_threads() const noexcept override { return mpi_allows_threads(); }
  bool is_finalized() const noexcept override { return mpi_is_finalized(); }
  std::shared_ptr<void> before_finalize(const std::function<void()>& step) override {
    return before_mpi_finalize(step);
  }

  void close(bool orderly) noexcept override {
    if (!orderly) return;
    if (!mpi_is_finalized() && drain()) MPI_Comm_free(&communicator_);
    end_using_mpi_cleanly();
  }

 private:
  /// Collective. Receives and drops the messages that are left for this rank, such as answers to a
  /// roll call in the last wait. Returns false if that takes too long.
  ///
  /// Open MPI gives a late message for a freed communicator to the next one that has its number.
  /// There it takes the place of a real message, and so a later context would hang or fail.
  bool drain() noexcept {
    struct Buffers {
      std::vector<std::uint64_t> sent;
      std::uint64_t due = 0;
      std::vector<std::shared_ptr<Message>> texts{};
    };
    std::shared_ptr<Buffers> buffers;
    try {
      buffers = std::make_shared<Buffers>(Buffers{{messages_to_.begin(), messages_to_.end()}});
      MPI_Request handle = MPI_REQUEST_NULL;
      check_mpi(MPI_Ireduce_scatter_block(buffers->sent.data(), &buffers->due, 1, MPI_UINT64_T,
                                          MPI_SUM, communicator_, &handle),
                "MPI_Ireduce_scatter_block");
      std::vector<Request> requests{wrap(handle)};
      for (const Clock::time_point start = Clock::now(); Clock::now() - start < longest_drain;) {
        for (const Tag tag : message_tags) {
          while (const std::optional<Incoming> message = next_message(tag)) {
            buffers->texts.push_back(message->text);
            requests.push_back(message->request);
          }
        }
        poll(requests);
        if (std::ranges::all_of(requests, &Request::finished) && messages_taken_ == buffers->due)
          return true;
        back_off(Clock::now() - start);
      }
    } catch (const std::exception&) {
      // The communicator then stays, which does no harm.
    }
    abandon(buffers);
    return false;
  }

  // A handle is a pointer in some MPI libraries, and an int in others.
  // NOLINTBEGIN(bugprone-sizeof-expression,bugprone-multi-level-implicit-pointer-conversion)
  Request wrap(MPI_Request handle) {
    Request request{this};
    static_assert(sizeof handle <= sizeof request.handle);
    std::memcpy(&request.handle, &handle, sizeof handle);
    return request;
  }
  static MPI_Request unwrap(const Request& request) {
    MPI_Request handle = MPI_REQUEST_NULL;
    if (!request.finished()) std::memcpy(&handle, &request.handle, sizeof handle);
    return handle;
  }
  // NOLINTEND(bugprone-sizeof-expression,bugprone-multi-level-implicit-pointer-conversion)

  MPI_Comm communicator_ = MPI_COMM_NULL;
  Peers peers_;
  std::vector<std::atomic<std::uint64_t>> messages_to_;
  std::atomic<std::uint64_t> messages_taken_ = 0;
};

}  // namespace

std::unique_ptr<Endpoint> make_mpi_endpoint(MPI_Comm communicator) {
  return std::make_unique<MpiEndpoint>(communicator);
}

std::unique_ptr<Endpoint> join_mpi_world() { return make_mpi_endpoint(MPI_COMM_WORLD); }

}  // namespace repliq::detail
