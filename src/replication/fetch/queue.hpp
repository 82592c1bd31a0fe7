#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "memory/staging.hpp"
#include "net/descriptor_socket.hpp"
#include "replication/fetch/fetch.hpp"
#include "replication/service_context.hpp"

namespace repliq::detail {

/// The fetches that one source is serving. It asks for a few chunks at a time, and so a source
/// holds nothing for a reader that has stopped.
class FetchQueue {
 public:
  /// Hears how each fetch goes.
  class Listener {
   public:
    virtual void on_arrival(const std::shared_ptr<Fetch>& fetch) = 0;
    virtual void on_missing(const std::shared_ptr<Fetch>& fetch) = 0;
    /// The source has the pack, or answers for it, but cannot send it.
    virtual void on_refusal(const std::shared_ptr<Fetch>& fetch, std::exception_ptr error) = 0;
    /// With a null `error` after an arrival.
    virtual void on_end(const std::shared_ptr<Fetch>& fetch, std::exception_ptr error) = 0;

   protected:
    ~Listener() = default;
  };

  FetchQueue(ServiceContext& service, Listener& listener, int source)
      : service_(service), listener_(listener), source_(source) {}
  /// Waits for the copies out of the source's memory.
  ~FetchQueue();
  FetchQueue(const FetchQueue&) = delete;
  FetchQueue& operator=(const FetchQueue&) = delete;

  /// Makes this the source of the fetch, which carries on from the bytes that have arrived.
  void take_on(const std::shared_ptr<Fetch>& fetch);
  void hurry(const std::shared_ptr<Fetch>& fetch) { queue_.push_front(fetch); }
  void hear(FetchReply reply);
  void confirm_nccl() {
    if (const auto pending = nccl_request_.lock()) pending->confirmed = true;
  }
  /// Says whether any payload landed.
  bool step();

  /// Counts questions that the source has yet to answer, besides requests.
  void expect(int change);
  void note_life() { heard_ = Clock::now(); }
  /// For how long the source has owed an answer and given none.
  Clock::duration silence() const { return owed() ? Clock::now() - heard_ : Clock::duration(); }
  /// Whether values from this source are worth keeping as bases.
  bool wants_bases() const { return link_.wants_bases(); }
  /// Whether chunks are on their way, and the last that came kept the coders busy.
  bool awaits_code() const noexcept { return came_small_ && owed(); }
  bool is_receiving() const noexcept { return !arriving_.empty() || !uploads_.empty(); }

 private:
  struct PendingRequest {
    FetchRequest request;
    /// For each part: the fetch, which keeps the memory, and its attempt.
    std::vector<std::pair<std::shared_ptr<Fetch>, std::uint32_t>> fetches{};
    std::size_t footprint = 0;
    /// For the network. It has no memory if the payload goes straight to its place.
    std::shared_ptr<PinnedSlot> staging = std::make_shared<PinnedSlot>();
    std::vector<Block> spares{};
    GpuLinks::Turn turn{};
    std::optional<Meter::Use> use{};
    FetchReply reply{};
    /// The exported pieces, if they could be mapped.
    std::shared_ptr<std::byte> mapped{};
    /// For each part of a locked loan, if it could be taken.
    std::vector<std::shared_ptr<std::byte>> loans{};
    /// Whether the source has said that NCCL sent it all. A receive may also finish because its
    /// sender was aborted.
    bool confirmed = false;
    /// Whether its payload times the link.
    bool is_timed = false;
    bool is_here = false;
    /// From then on, for each part. Null unless it is being decoded. Last, as they use the rest.
    std::vector<std::shared_ptr<CodingJob>> decodings{};
  };
  struct Arrival {
    std::shared_ptr<PendingRequest> pending;
    std::function<bool()> done;
  };

  /// The copy that takes payload which has landed, or has been mapped, to a GPU.
  struct Upload {
    Event end;
    std::shared_ptr<std::byte> mapped;
    /// That of the request, if the source holds exported memory for it.
    std::optional<std::uint64_t> ticket;
  };

  bool owed() const noexcept { return questions_ > 0 || !open_.empty() || !arriving_.empty(); }
  std::shared_ptr<Fetch> next_in_queue();
  Path path_for(const Fetch& fetch) const;
  bool request_more();
  bool add_part(PendingRequest& pending, const std::shared_ptr<Fetch>& fetch);

  /// Says whether the payload is here and decoded.
  bool advance(const Arrival& arrival);
  void start_decoding(PendingRequest& pending);
  void land(PendingRequest& pending);
  /// Says whether the part's bytes are now in place.
  bool place(PendingRequest& pending, std::size_t part);
  Descriptor next_descriptor(const FetchReply& reply);
  /// Maps the memory that came as descriptors: exported pieces, or the arenas of a locked loan.
  void map_descriptors(PendingRequest& pending);
  void stop_mapping(std::string_view cause);

  ServiceContext& service_;
  Listener& listener_;
  int source_;
  LinkChoice link_{service_.local.settings.deltas, !service_.members.on_this_node(source_),
                   service_.fabric.coders.threads()};
  /// A fetch may be here twice, or belong here no longer.
  std::deque<std::shared_ptr<Fetch>> queue_;
  std::map<std::uint64_t, std::shared_ptr<PendingRequest>> open_;
  std::deque<Arrival> arriving_;
  std::deque<Upload> uploads_;
  std::uint64_t tickets_ = 0;
  int questions_ = 0;
  Clock::time_point heard_;
  /// For the source's descriptors. Made at the first request for any.
  std::optional<DescriptorSocket> socket_;
  /// Those of the last locked loan, which stay mapped for the next.
  std::vector<std::shared_ptr<SharedArena>> arenas_;
  bool can_map_ = true;
  bool came_small_ = false;
  std::weak_ptr<PendingRequest> nccl_request_;
};

}  // namespace repliq::detail
