#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "replication/fetch/queue.hpp"

namespace repliq::detail {

/// The half of a progress thread that gets packs: it finds each one a source, and another if that
/// fails. A pack that several orders want is fetched once.
class Fetcher final : private FetchQueue::Listener {
 public:
  explicit Fetcher(ServiceContext& service) : service_(service) {}

  void add(const std::shared_ptr<FetchOrder>& order);
  void hear(int from, MessageBody& body);
  /// Says whether any payload landed. Throws once an owner has been silent for the timeout.
  bool step();
  /// The source has gone. Says whether any fetch had to turn elsewhere.
  bool lose(int source);
  /// The one owner of all packs has lost what it was asked, and is asked again.
  void start_over(int owner);
  /// Fails every order.
  void cancel(const std::exception_ptr& error);

  /// Null unless the pack is on its way here.
  std::shared_ptr<Fetch> fetch_of(std::uint64_t pack) const;
  void hurry(const std::shared_ptr<Fetch>& fetch);
  bool is_idle() const { return fetches_.empty() && deferred_.empty() && !is_receiving(); }
  bool is_receiving() const;
  bool awaits_code() const;

 private:
  void on_arrival(const std::shared_ptr<Fetch>& fetch) override;
  void on_missing(const std::shared_ptr<Fetch>& fetch) override;
  void on_refusal(const std::shared_ptr<Fetch>& fetch, std::exception_ptr error) override;
  void on_end(const std::shared_ptr<Fetch>& fetch, std::exception_ptr error) override;

  void add(const std::shared_ptr<FetchOrder>& order, const std::shared_ptr<Pack>& pack);
  FetchQueue& queue_for(int rank);
  std::uint64_t base_for(const Fetch& fetch);
  void locate(const std::shared_ptr<Fetch>& fetch, int avoid);
  /// Whether what has come has the digests of the commit, where those are known.
  bool is_sound(const Fetch& fetch) const;
  /// A slice has none, and so gets one now. Says whether that is its relay's.
  static bool take_slice_digest(const Fetch& fetch);
  void settle(Pack& pack, FetchOrder& order, std::exception_ptr error) const;
  void send_messages();
  void settle_ended();
  void check_silence();

  ServiceContext& service_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Fetch>> fetches_;
  /// A pack and its stand-in have one id, and so are fetched one after the other.
  std::vector<std::pair<std::shared_ptr<FetchOrder>, std::shared_ptr<Pack>>> deferred_;
  /// By the id of a pack, how many of its slices are being fetched.
  std::unordered_map<std::uint64_t, int> slices_under_way_;
  std::map<int, FetchQueue> queues_;
  /// For each owner, what this step has to ask it and to tell it.
  std::map<int, schema::LocateT> queries_;
  std::map<int, schema::ReceivedT> receipts_;
  /// Orders that are settled only after those receipts, which their pins must outlast.
  std::vector<std::pair<std::shared_ptr<Fetch>, std::exception_ptr>> ended_;
  Clock::time_point last_step_;
  Clock::time_point next_check_;
  /// For how long the slowest owner had been silent at the last check.
  Clock::duration longest_silence_{};
  Deadline deadline_{service_.group.log(), service_.group.rank(), "a fetch"};
};

}  // namespace repliq::detail
