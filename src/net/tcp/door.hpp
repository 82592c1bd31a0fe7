#pragma once

#include <functional>
#include <future>
#include <mutex>
#include <vector>

#include "net/tcp/network.hpp"

namespace repliq::detail {

/// Brings a running job and its newcomers together at the rendezvous addresses, whichever of their
/// processes are alive. Each process listens at one of those that is on its host and free, if there
/// is any. At the others, newcomers ask for the members' cards, and the job's rank 0 offers them.
class Door {
 public:
  struct Roster {
    /// Empty in a process that is not a member.
    std::vector<Message> cards;
    bool is_first = false;
  };

  /// A member's. `roster` runs on the door's thread. Once it is empty, the door closes.
  Door(std::string_view token, std::vector<Address> addresses, std::function<Roster()> roster);
  /// A newcomer's. Unless it `listens`, it asks only once at each address.
  Door(std::string_view token, std::vector<Address> addresses, bool listens);
  ~Door() { close(); }
  Door(const Door&) = delete;
  Door& operator=(const Door&) = delete;

  void close() noexcept { network_.stop(); }

  /// For a newcomer: the members' cards, once a member has given them. Throws if a member has
  /// another token or protocol.
  std::vector<Message> found() const;
  /// Whether every address has been asked, and none will be again.
  bool has_given_up() const noexcept { return callers_ == 0; }

 private:
  void start(bool listens);
  void try_to_listen();
  asio::awaitable<void> keep_listening();
  asio::awaitable<void> keep_calling(Address address, bool repeats);
  asio::awaitable<Reply> ask(Address address, Hello hello);
  asio::awaitable<void> answer(ConnectionRef connection, Hello hello);
  void note_found(std::vector<Message> cards, std::exception_ptr error = nullptr);

  Network network_;
  const std::vector<Address> addresses_;
  const std::function<Roster()> roster_;
  const Address* held_ = nullptr;
  std::atomic<std::size_t> callers_ = addresses_.size();

  mutable std::mutex mutex_;
  std::vector<Message> found_;
  std::exception_ptr error_;
};

}  // namespace repliq::detail
