#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "memory/staging.hpp"
#include "replication/fetch/fetch.hpp"
#include "replication/service_context.hpp"

namespace repliq::detail {

/// Where the bytes of a requested part lie. Without a pack, this rank has none.
struct Found {
  std::shared_ptr<Pack> pack{};
  std::shared_ptr<Fetch> fetch{};
  std::size_t replica = 0;
  Bytes bytes{};
  bool ready = true;
  /// If set, the part is of this slice of `pack`. Its bytes are gathered as they depart, into
  /// `memory`.
  std::optional<Cut> cut{};
  std::shared_ptr<std::byte> memory{};
};
using Finds = std::shared_ptr<std::vector<Found>>;

/// The answers whose payload goes through the endpoint. Their parts are coded, or copied from a
/// GPU, in the background, and each reader gets its answers in order.
class Departures {
 public:
  explicit Departures(ServiceContext& service) : service_(service) {}

  /// `reply` has every part unserved, and the `finds` are ready.
  void add(int to, const FetchRequest& request, const Finds& finds, FetchReply reply);
  /// Sends what it can. Says whether it has sent anything, or waits for a GPU's copy.
  bool step();
  /// Whether chunks are being coded, and the last kept the coders busy.
  bool is_coding() const noexcept { return went_small_ && !under_way_.empty(); }
  bool is_idle() const noexcept { return by_reader_.empty(); }
  /// Whether so few answers are on their way that this reader may have another.
  bool has_room_for(int to) const;
  void forget(int to);
  void clear();

 private:
  /// One part's coding, which the answers to several readers may be waiting for.
  struct Encoding {
    CodedChunks::Key key{};
    Found values{};
    Block out{};
    /// Null once it is over.
    std::optional<CodingJob> job{};
    CodedChunk result{};
    double seconds = 0;
  };
  /// How many answers have been begun, and have not left yet.
  struct Loads {
    std::map<int, std::size_t> by_reader;
    std::size_t total = 0;
  };
  /// Counts as one of those while it lives.
  struct Load {
    Load(std::shared_ptr<Loads> counts, int reader) : loads(std::move(counts)), to(reader) {
      ++loads->by_reader[to];
      ++loads->total;
    }
    ~Load() {
      if (--loads->by_reader[to] == 0) loads->by_reader.erase(to);
      --loads->total;
    }
    Load(const Load&) = delete;
    Load& operator=(const Load&) = delete;

    std::shared_ptr<Loads> loads;
    int to;
    std::shared_ptr<const void> memory;
  };
  struct Departure {
    FetchReply reply;
    Finds finds;
    std::shared_ptr<Load> load;
    /// For each part. Null for one that goes raw, or not at all.
    std::vector<std::shared_ptr<Encoding>> encodings{};
    bool is_laid_out = false;
    /// Where the payload is put together, unless it can leave from where it lies.
    std::shared_ptr<PinnedSlot> staging = std::make_shared<PinnedSlot>();
    ConstBytes payload{};
    std::shared_ptr<const void> memory{};
  };

  /// A part of a slice, from the host replica of its whole pack.
  std::shared_ptr<std::byte> gather(const std::shared_ptr<Pack>& whole, const Cut& cut,
                                    const WantedPart& part) const;
  /// The older values of the part, or none.
  Base base_for(const WantedPart& part, const Found& found, Device device) const;
  /// Clears `found` if the reader should rather turn to the owner.
  std::shared_ptr<Encoding> encoding_for(int to, const WantedPart& part, Found& found);
  bool poll(Encoding& encoding);
  void lay_out(Departure& departure);

  ServiceContext& service_;
  std::shared_ptr<Loads> loads_ = std::make_shared<Loads>();
  std::map<int, std::deque<Departure>> by_reader_;
  std::map<CodedChunks::Key, std::weak_ptr<Encoding>> under_way_;
  bool went_small_ = false;
};

}  // namespace repliq::detail
