#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/wire.hpp"
#include "group/group.hpp"
#include "group/roll_call.hpp"

namespace repliq::detail {

/// Such as `array "w" and 3 more`, for a Subject. Empty if `count` is zero.
std::string name_arrays(std::string_view first, std::size_t count = 1);

/// One rank's part in one collective call. Every wait in it has a deadline.
///
/// Work that may fail on one rank alone goes inside `attempt`. That rank then goes on through the
/// same exchanges as the others, with empty hands, until `agree` gives the error to all. The first
/// exchange of a call is always `agree`, so that ranks in different calls still match.
class Call {
 public:
  /// While it lives, the message of a stall says what the call is about, such as an array.
  class Subject {
   public:
    Subject(Call& call, std::function<std::string()> describe)
        : call_(call), outer_(std::exchange(call.subject_, std::move(describe))) {}
    ~Subject() { call_.subject_ = std::move(outer_); }
    Subject(const Subject&) = delete;
    Subject& operator=(const Subject&) = delete;

   private:
    Call& call_;
    std::function<std::string()> outer_;
  };

  Call(Group& group, std::string_view description, std::uint64_t number, bool overlaps_caller)
      : group_(group),
        description_(description),
        number_(number),
        overlaps_caller_(overlaps_caller),
        roll_call_(group, description, number) {}
  ~Call() { group_.buffers_.clear(); }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  Group& group() const noexcept { return group_; }
  Endpoint& endpoint() const noexcept { return group_.endpoint(); }
  const Peers& peers() const noexcept { return group_.peers(); }
  Fabric& fabric() const noexcept { return group_.fabric(); }
  int rank() const noexcept { return peers().rank(); }
  int ranks() const noexcept { return peers().ranks(); }
  std::string_view description() const noexcept { return description_; }
  /// Counts the group's calls, from 1.
  std::uint64_t number() const noexcept { return number_; }

  /// Throws if word of a failure came while this rank was away.
  void begin();
  /// Runs `work` unless an earlier attempt failed, and keeps what it throws for `agree`.
  void attempt(FunctionRef<void()> work);
  /// Throws the same AgreedError on every rank if one has failed or is in another call. Otherwise
  /// returns the largest `value`. Also a barrier.
  std::uint64_t agree(std::uint64_t value = 0);
  /// The same, and says whether every rank gave the same `value`.
  bool agree_on(std::uint64_t value);
  /// In place of a whole call, for a rank whose input is bad. Throws an AgreedError.
  void refuse(std::string_view cause);

  /// Throws unless the group has that rank. `role` is what it was to be, such as "root".
  void require_rank(int rank, std::string_view role) const;

  /// Returns the root's message.
  Message broadcast(Message message, int root);
  /// Returns every rank's message.
  std::vector<Message> all_gather(const Message& message);
  /// Fills in the other ranks' parts of `all`, and allocates nothing. Rank r's part is from byte
  /// `starts[r]` to `starts[r + 1]`. The caller must keep `all`.
  void all_gather_in_place(void* all, std::span<const std::size_t> starts);
  void send(Message message, std::span<const int> to);
  Message receive(int from);

  /// Polls until `done`. `what` completes "while waiting for".
  void wait(std::string_view what, FunctionRef<bool()> done);
  /// Says that this rank moved data, which puts off everyone's deadline.
  void note_work() { roll_call_.note_work(); }
  /// As note_work, for a long stretch of work with no wait in it. Call it every so often.
  void keep_alive();
  void depend_on_caller(std::function<std::string()> owed) {
    roll_call_.depend_on_caller(std::move(owed));
  }
  /// Whether it is a background call, whose caller has yet to make its inputs.
  bool overlaps_caller() const noexcept { return overlaps_caller_; }
  /// Lets the others' waits in this call know that this rank's part will never come.
  void raise_alarm();
  bool alarm_raised() const noexcept { return roll_call_.alarm_raised(); }

  /// Holds memory that a transport uses until the call ends, or for good if that is fatal.
  void keep(std::shared_ptr<const void> buffers) { group_.buffers_.push_back(std::move(buffers)); }
  void abandon_buffers() noexcept;

 private:
  struct Failure {
    ErrorCode code;
    std::string message;
  };

  Tag tag() const noexcept { return group_.tags_.steps; }
  template <class T>
  T& kept(T value) {
    auto holder = std::make_shared<T>(std::move(value));
    keep(holder);
    return *holder;
  }
  /// The transfers of one step of a collective algorithm.
  using Round = std::array<Request, 4>;
  /// Calls `start_round`, and again each time that its transfers have finished, until it says that
  /// there are no more.
  void run_rounds(std::string_view what, FunctionRef<bool(Round&)> start_round);
  void finish(Request request, std::string_view what);
  /// Leaves the largest of every rank's values in the first of the group's votes.
  void reduce_votes();
  void broadcast_in_place(std::span<std::byte> bytes, int root);
  void stop_if_interrupted();
  [[noreturn]] void throw_agreed_error();

  Group& group_;
  std::string_view description_;
  std::uint64_t number_;
  bool overlaps_caller_;
  RollCall roll_call_;
  std::function<std::string()> subject_;
  std::optional<Failure> failure_;
};

}  // namespace repliq::detail
