#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "store/lazy/depot.hpp"
#include "store/lazy/fetch.hpp"

namespace repliq::detail {

/// What this rank is fetching from one other. It asks for a few chunks at a time, and so a source
/// holds nothing for a reader that has stopped.
class Link {
 public:
  /// Hears how each fetch goes.
  class Listener {
   public:
    virtual void on_arrival(const std::shared_ptr<Fetch>& fetch) = 0;
    virtual void on_missing(const std::shared_ptr<Fetch>& fetch) = 0;
    /// With a null `error` after an arrival.
    virtual void on_end(const std::shared_ptr<Fetch>& fetch, std::exception_ptr error) = 0;

   protected:
    ~Listener() = default;
  };

  Link(Depot& depot, Listener& listener, int source)
      : depot_(depot), listener_(listener), source_(source) {}

  /// Makes this the source of the fetch, which carries on from the bytes that have arrived.
  void take_on(const std::shared_ptr<Fetch>& fetch);
  void hurry(const std::shared_ptr<Fetch>& fetch) { queue_.push_front(fetch); }
  void hear(FetchReply reply);
  void confirm_nccl() {
    if (const auto ask = nccl_ask_.lock()) ask->confirmed = true;
  }
  /// Says whether any payload landed.
  bool step();

  /// Counts questions that the source has yet to answer, besides requests.
  void expect(int change);
  void note_life() { heard_ = Clock::now(); }
  /// For how long the source has owed an answer and given none.
  Clock::duration silence() const { return owed() ? Clock::now() - heard_ : Clock::duration(); }
  bool landing() const noexcept { return !landings_.empty(); }
  void close_import() noexcept { imports_.clear(); }

 private:
  struct Ask {
    FetchRequest request;
    /// For each part: the fetch, which keeps the memory, and its attempt.
    std::vector<std::pair<std::shared_ptr<Fetch>, std::uint32_t>> fetches{};
    std::size_t footprint = 0;
    Block staging{};
    std::vector<Block> spares{};
    GpuLinks::Turn turn{};
    std::optional<Meter::Use> use{};
    FetchReply reply{};
    /// Whether a parcel goes straight to its place.
    bool in_place = false;
    /// By the source, for NCCL. A receive may also finish because its sender was aborted.
    bool confirmed = false;
  };
  struct Landing {
    std::shared_ptr<Ask> ask;
    std::function<bool()> done;
  };

  bool owed() const noexcept { return questions_ > 0 || !asks_.empty() || landing(); }
  std::shared_ptr<Fetch> next_in_queue();
  Path path_for(const Fetch& fetch) const;
  bool ask_for_more();
  bool add_part(Ask& ask, const std::shared_ptr<Fetch>& fetch);

  void land(Ask& ask);
  /// Says whether the part's bytes are now in place.
  bool place(Ask& ask, std::size_t part);
  std::byte* import_for(const Ask& ask);

  Depot& depot_;
  Listener& listener_;
  int source_;
  /// A fetch may be here twice, or belong here no longer.
  std::deque<std::shared_ptr<Fetch>> queue_;
  std::map<std::uint64_t, std::shared_ptr<Ask>> asks_;
  std::deque<Landing> landings_;
  std::uint64_t tickets_ = 0;
  int questions_ = 0;
  Clock::time_point heard_;
  /// The source's exported memory, by the GPU that opened it.
  std::map<int, std::shared_ptr<std::byte>> imports_;
  bool can_import_ = true;
  std::weak_ptr<Ask> nccl_ask_;
};

}  // namespace repliq::detail
