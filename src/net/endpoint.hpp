#pragma once

#include <array>
#include <climits>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/backoff.hpp"
#include "core/wire.hpp"
#include "net/peers.hpp"
#include "telemetry/traffic.hpp"

namespace repliq::detail {

/// What one rank sends to another under one tag arrives in order. Tags never hold each other up.
enum class Tag : std::uint8_t {
  // The receiver knows what is coming, and says where it goes.
  control,  ///< The steps of a collective call.
  payload,  ///< Chunks of a push, and partial sums.
  label,    ///< How each chunk of a push is coded.
  receipt,  ///< Word that such a chunk has come.
  result,   ///< Finished sums.
  fetched,  ///< The bytes that a reader has asked for.
  watched,  ///< The steps of a watchdog's call.
  // Messages, which come unannounced.
  notice,       ///< Between ranks that are in a collective call.
  watchdog,     ///< Between watchdogs that are in a call.
  liveness,     ///< Between liveness monitors.
  replication,  ///< Between replication services.
};

inline constexpr std::array message_tags{Tag::notice, Tag::watchdog, Tag::liveness,
                                         Tag::replication};
constexpr bool carries_messages(Tag tag) { return tag >= Tag::notice; }

/// The most bytes in one send, since MPI counts them in an int.
inline constexpr std::size_t largest_send = INT_MAX;

class Endpoint;
struct Tenure;

/// A send or a receive in flight. Its buffer must outlive it, and it cannot be cancelled.
struct Request {
  /// Null once it has finished.
  Endpoint* endpoint = nullptr;
  /// How that endpoint knows it.
  const void* queue = nullptr;
  std::uint64_t handle = 0;

  bool finished() const noexcept { return endpoint == nullptr; }
  /// Polls it, and says whether it has finished.
  bool test();
};

/// Ordered messages and payload to each of a set of peers, and word when one is lost. No call
/// waits for a peer, and any thread may call it if allows_threads says so.
class Endpoint {
 public:
  /// A message whose `text` is whole once its `request` has finished.
  struct Incoming {
    int from;
    std::shared_ptr<Message> text;
    Request request{};
  };
  struct Loss {
    int rank;
    std::string cause;
  };

  virtual ~Endpoint() = default;

  virtual const Peers& peers() const noexcept = 0;
  /// The meter that counts its payload.
  virtual Meter& meter_in(Traffic& traffic) const noexcept = 0;

  virtual Request send(std::span<const std::byte> bytes, int to, Tag tag) = 0;
  /// `bytes` must have the size of the matching send.
  virtual Request receive(std::span<std::byte> bytes, int from, Tag tag) = 0;
  /// The next message under that tag from any peer, if one has begun to arrive.
  virtual std::optional<Incoming> next_message(Tag tag) = 0;
  /// Drives the transfers, and marks those of `requests` that have finished.
  virtual void poll(std::span<Request> requests) = 0;

  /// Pauses a polling loop that has been idle for `idle`, for a millisecond at most. The loop keeps
  /// `progress`, by which the endpoint knows whether anything has finished since the last pause.
  virtual void pause(Clock::duration idle, std::uint64_t& /*progress*/) { back_off(idle); }

  /// The first peer that this one can no longer reach. Requests with it never finish.
  virtual std::optional<Loss> lost_peer() const { return std::nullopt; }

  /// Null unless its peers are one epoch of a job that outlives lost ranks.
  virtual const Tenure* tenure() const noexcept { return nullptr; }
  /// Whether it has closed, and will never touch the buffers of unfinished requests.
  virtual bool has_let_go() const noexcept { return false; }

  virtual bool allows_threads() const noexcept { return true; }
  /// Whether the application has ended the library underneath, as MPI_Finalize does.
  virtual bool is_finalized() const noexcept { return false; }
  /// Runs `step` just before that happens, for as long as the result lives.
  virtual std::shared_ptr<void> before_finalize(const std::function<void()>& /*step*/) {
    return nullptr;
  }

  /// `orderly` says that every rank is closing, and that nothing but messages is in flight.
  virtual void close(bool orderly) noexcept = 0;
};

inline bool Request::test() {
  if (!finished()) endpoint->poll({this, 1});
  return finished();
}

}  // namespace repliq::detail
