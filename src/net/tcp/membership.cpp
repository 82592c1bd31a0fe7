#include "net/membership/membership.hpp"

#include <condition_variable>
#include <mutex>

#include <asio/post.hpp>

#include "core/ranges.hpp"
#include "core/thread_pool.hpp"
#include "net/membership/agreement.hpp"
#include "net/membership/heartbeat.hpp"
#include "net/membership/verdicts.hpp"
#include "net/tcp/door.hpp"
#include "net/tcp/endpoint.hpp"
#include "net/tcp/heartbeat_links.hpp"
#include "net/tcp/meeting.hpp"

namespace repliq::detail {
namespace {

using namespace std::chrono_literals;
using Standing = Agreement::Standing;

/// A peer is suspected after this many ticks of silence. Counting ticks, and not time, keeps a
/// pause of this process's own off the peer's account.
constexpr int ticks_of_silence = 16;

std::int64_t stamp_of(Clock::time_point time) { return time.time_since_epoch().count(); }

View view_of(std::uint64_t epoch, const std::vector<Message>& cards) {
  View view{.epoch = epoch};
  for (const Message& card : cards)
    view.members.push_back({decode<Card>(card, largest_hello).nonce, card});
  return view;
}

class TcpMembership final : public Membership,
                            public std::enable_shared_from_this<TcpMembership>,
                            private HeartbeatLinks::Listener {
 public:
  TcpMembership(Launch launch, Options options, Binding binding, Listening listening, View known)
      : launch_(std::move(launch)),
        options_(std::move(options)),
        binding_(std::move(binding)),
        log_(launch_.rank, launch_.log_level, options_.logger),
        network_(std::move(listening.network)),
        agreement_({listening.card.nonce, encode(listening.card)}, std::move(known)),
        links_(*network_, *this, listening.card) {
    const Lock lock(mutex_);
    react();
    network_->spawn(keep_time());
  }
  ~TcpMembership() override {
    door_.reset();
    network_->stop();
  }

  std::unique_ptr<Endpoint> next_endpoint() override {
    StartClock clock(launch_, options_, "the regroup");
    std::optional<Listening> listening;
    std::uint64_t offered = 0;
    std::vector<Card> cards;
    Tenure tenure{shared_from_this()};
    const auto all_have_asked = [&] {
      Lock lock(mutex_);
      if (out_) throw FatalError(*out_);
      const View& view = agreement_.view();
      if (view.epoch == used_epoch_) agreement_.stop();
      if (view.epoch > std::max(used_epoch_, offered)) {
        listening = listen_as(introduce_this_process(), launch_.token, binding_);
        offered = view.epoch;
        agreement_.set_endpoint(encode(listening->card));
      }
      react();
      const std::vector<Message> all = agreement_.endpoints();
      if (offered == 0 || offered != view.epoch || std::ranges::count(all, Message()) > 0) {
        if (view.epoch <= std::max(used_epoch_, offered)) changed_.wait_for(lock, 20ms);
        return false;
      }
      for (const Message& card : all) cards.push_back(decode<Card>(card, largest_hello));
      tenure.epoch = used_epoch_ = view.epoch;
      tenure.steps = view.steps;
      verdicts_.erase(verdicts_.begin(), verdicts_.lower_bound(used_epoch_));
      return true;
    };
    try {
      clock.wait(all_have_asked, [&] { return name_awaited(); });
    } catch (const FatalError& error) {
      leave(error);
      throw;
    }
    open_door();
    auto& [network, own] = listening.value();
    const auto rank = std::ranges::find(cards, own.nonce, &Card::nonce) - cards.begin();
    return make_tcp_endpoint(std::move(network), static_cast<int>(rank), std::move(cards),
                             std::move(tenure));
  }

  bool has_ended(std::uint64_t epoch) const noexcept override { return epoch != epoch_; }

  FatalError end(std::uint64_t epoch, const FatalError& fault,
                 FunctionRef<bool()> interrupted) override {
    Lock lock(mutex_);
    if (!has_ended(epoch)) agreement_.stop({fault.code(), fault.what()});
    react();
    while (!changed_.wait_for(lock, 20ms, [&] { return has_ended(epoch); })) {
      lock.unlock();
      if (interrupted()) leave({ErrorCode::interrupted, "the wait for a majority was interrupted"});
      lock.lock();
    }
    const auto verdict = verdicts_.find(epoch);
    return out_ ? *out_ : verdict != verdicts_.end() ? verdict->second : fault;
  }

  bool count_step(std::uint64_t epoch) override {
    const Lock lock(mutex_);
    return !has_ended(epoch) && agreement_.count_step();
  }
  std::uint64_t steps() const override {
    const Lock lock(mutex_);
    return out_ ? 0 : agreement_.own().steps;
  }
  bool has_applicants() const override {
    const Lock lock(mutex_);
    return agreement_.has_applicants();
  }
  bool is_out() const override {
    const Lock lock(mutex_);
    return out_.has_value();
  }

  void confirm(bool strict, std::string_view action) override {
    const std::int64_t since =
        stamp_of(Clock::now() - (strict ? Clock::duration() : launch_.heartbeat_timeout / 2));
    // No view can have been chosen while a majority had not stopped.
    const auto vouches = [&](ProcessId id) {
      const Standpoint* said = agreement_.standpoint_of(id);
      const auto contact = contacts_.find(id);
      return said != nullptr && !said->has_stopped &&
             (said == &agreement_.own() ||
              (contact != contacts_.end() && contact->second.echo >= since));
    };
    Lock lock(mutex_);
    while (!is_winding_up_ && (out_ || !agreement_.view().is_majority(vouches))) {
      if (out_) {
        throw FatalError(out_->code(), fmt::format("cannot {}: {}", action, out_->what()),
                         out_->ranks());
      }
      for (auto& [id, contact] : contacts_) contact.is_due = contact.is_urgent = true;
      flush_soon();
      const std::uint64_t epoch = epoch_;
      changed_.wait_for(lock, 100ms,
                        [&] { return epoch != epoch_ || agreement_.view().is_majority(vouches); });
    }
  }

  void wind_up() noexcept override {
    close_door();
    const Lock lock(mutex_);
    is_winding_up_ = !out_;
  }

  void leave(const FatalError& cause) noexcept override {
    close_door();
    Lock lock(mutex_);
    if (std::exchange(has_left_, true)) return;
    if (!out_) out_ = cause;
    epoch_ = 0;
    changed_.notify_all();
    flush_soon();
    // The others may need the last view that this process has learnt.
    changed_.wait_for(lock, 200ms, [&] { return is_cut_off_; });
    lock.unlock();
    network_->stop();
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Contact {
    std::uint64_t revision_sent = 0;
    bool is_due = true;
    bool is_urgent = false;
    int silent_ticks = 0;
    /// Its newest stamp, and the newest of this process's that it has sent back.
    std::int64_t stamp = 0;
    std::int64_t echo = 0;
  };

  void open_door() {
    const std::lock_guard lock(door_mutex_);
    if (door_) return;
    door_.emplace(launch_.token, parse_addresses(launch_.rendezvous), [this] {
      const Lock state(mutex_);
      Door::Roster roster;
      if (out_) return roster;
      for (const Member& member : agreement_.view().members) roster.cards.push_back(member.card);
      roster.is_first = agreement_.view().members[0].id == agreement_.own().self.id;
      return roster;
    });
  }
  void close_door() noexcept {
    const std::lock_guard lock(door_mutex_);
    if (door_) door_->close();
  }

  std::string name_awaited() const {
    const Lock lock(mutex_);
    if (agreement_.standing() == Standing::applicant) return "the job to take it in";
    if (agreement_.own().has_stopped) return "a majority of the ranks";
    std::vector<int> late;
    for (int rank = 0; const Message& endpoint : agreement_.endpoints()) {
      if (endpoint.empty()) late.push_back(rank);
      ++rank;
    }
    return fmt::format("{} of the new group to call regroup", name_ranks(late));
  }

  // The caller of these four holds the mutex.

  /// Acts on what has changed in the agreement.
  void react() {
    for (View& next : agreement_.take_views()) {
      if (entered_.epoch > 0 && !out_) {
        const FatalError verdict = verdict_on(entered_, next, agreement_.own().self.id);
        verdicts_.emplace(entered_.epoch, verdict);
        if (!next.has(agreement_.own().self.id)) out_ = verdict;
        if (!verdict.ranks().empty()) report(verdict.what());
      }
      entered_ = std::move(next);
      stopped_ticks_ = 0;
    }
    if (agreement_.standing() == Standing::without_majority) give_up("have gone");
    epoch_ = out_ ? 0 : entered_.epoch;
    changed_.notify_all();
    if (std::exchange(revision_, agreement_.revision()) != revision_ || out_ || has_mail_)
      flush_soon();
  }

  void give_up(std::string_view fate) {
    if (out_) return;
    out_ = verdict_without_majority(agreement_.own(), fate);
    if (entered_.epoch > 0) report(out_->what());
  }

  void flush_soon() {
    has_mail_ = false;
    if (!std::exchange(will_flush_, true)) asio::post(network_->io(), [this] { flush(); });
  }
  void report(std::string line) {
    if (!is_winding_up_) lines_.push_back(std::move(line));
  }

  // The rest runs on the network's thread.

  void flush() {
    Lock lock(mutex_);
    will_flush_ = false;
    const std::vector<Member> peers = out_ ? std::vector<Member>() : agreement_.correspondents();
    for (const Member& peer : peers) contacts_.try_emplace(peer.id);
    links_.flush(peers);
    is_cut_off_ = out_ && links_.is_empty();
    changed_.notify_all();
    // A logger may have to wait, as Python's does for its lock, and heartbeats must not.
    if (lines_.empty() || !logging_.finished()) return;
    lines_being_logged_ = std::exchange(lines_, {});
    try {
      logging_.start();
    } catch (const std::system_error&) {
      // The system has no thread to spare, and the program gets the same as its error.
    }
  }

  asio::awaitable<void> keep_time() {
    const auto period = std::max(launch_.heartbeat_timeout / ticks_of_silence, 1ms);
    for (int ticks = 0;; ++ticks) {
      co_await network_->sleep(period);
      links_.drop_lingering();
      tick(ticks % 2 == 0, period);
    }
  }

  void tick(bool beats, std::chrono::milliseconds period) {
    const Lock lock(mutex_);
    for (auto& [id, contact] : contacts_) {
      contact.is_due |= beats;
      if (++contact.silent_ticks == ticks_of_silence) agreement_.set_silent(id, true);
    }
    agreement_.tick();
    if (agreement_.own().has_stopped && ++stopped_ticks_ * period > launch_.timeout)
      give_up(fmt::format("have been out of reach for {} s", in_seconds(launch_.timeout)));
    react();
    flush_soon();
  }

  std::optional<Message> next_for(ProcessId peer) override {
    const Lock lock(mutex_);
    Contact& contact = contacts_[peer];
    const bool has_news = contact.revision_sent != agreement_.revision();
    if (!std::exchange(contact.is_due, false) && !has_news) return std::nullopt;
    contact.revision_sent = agreement_.revision();
    const Standpoint& own = agreement_.own();
    return write_heartbeat({stamp_of(Clock::now()), own.has_stopped || out_ ? 0 : contact.stamp,
                            std::exchange(contact.is_urgent, false),
                            has_news ? std::optional(own) : std::nullopt});
  }

  void on_message(const Member& from, const Message& message) override {
    Heartbeat heartbeat = read_heartbeat(message, from);
    const Lock lock(mutex_);
    Contact& contact = contacts_[from.id];
    const bool was_silent = std::exchange(contact.silent_ticks, 0) >= ticks_of_silence;
    has_mail_ |= heartbeat.standpoint.has_value() || heartbeat.is_urgent;
    contact.stamp = heartbeat.stamp;
    contact.echo = std::max(contact.echo, heartbeat.echo);
    contact.is_due |= heartbeat.is_urgent;
    if (out_) return;
    if (heartbeat.standpoint) agreement_.hear(std::move(*heartbeat.standpoint));
    if (was_silent) agreement_.set_silent(from.id, false);
    react();
  }

  void on_closed(ProcessId peer) override {
    const Lock lock(mutex_);
    contacts_.erase(peer);
    if (!out_) agreement_.note_closed(peer);
    react();
  }

  const Launch launch_;
  const Options options_;
  const Binding binding_;
  const Log log_;
  /// Before the links, whose timers and sockets must be destroyed first.
  const std::unique_ptr<Network> network_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Agreement agreement_;
  /// The agreement's view and revision as of the last react.
  View entered_;
  std::uint64_t revision_ = 0;
  /// That view's, or 0 once this process is out.
  std::atomic<std::uint64_t> epoch_ = 0;
  /// The newest that has had an endpoint.
  std::uint64_t used_epoch_ = 0;
  std::map<std::uint64_t, FatalError> verdicts_;
  /// Why this process is no longer in the job.
  std::optional<FatalError> out_;
  std::map<ProcessId, Contact> contacts_;
  std::int64_t stopped_ticks_ = 0;
  /// Whether a message has come that may need an answer.
  bool has_mail_ = false;
  bool will_flush_ = false;
  bool is_winding_up_ = false;
  bool has_left_ = false;
  bool is_cut_off_ = false;
  std::vector<std::string> lines_;
  std::vector<std::string> lines_being_logged_;
  Task logging_{[this] {
    for (const std::string& line : lines_being_logged_) log_.warn(line);
  }};

  std::mutex door_mutex_;
  std::optional<Door> door_;
  /// Last, as it starts to take calls.
  HeartbeatLinks links_;
};

/// The cards of a running job's members, or none if `door` gives up.
std::vector<Message> wait_at(const Door& door, StartClock& clock, const Launch& launch) {
  std::vector<Message> cards;
  const auto has_answer = [&] {
    const bool has_given_up = door.has_given_up();
    cards = door.found();
    if (cards.empty() && !has_given_up) std::this_thread::sleep_for(2ms);
    return has_given_up || !cards.empty();
  };
  clock.wait(has_answer, [&] { return "a running job at " + launch.rendezvous; });
  return cards;
}

/// A running job answers within a second, so a long wait would only be for one that has ended.
std::vector<Message> find_running_job(Launch launch, const Options& options) {
  launch.start_timeout = std::min<std::chrono::milliseconds>(launch.start_timeout, 30s);
  StartClock clock(launch, options, "the search for the job");
  return wait_at(Door(launch.token, parse_addresses(launch.rendezvous), true), clock, launch);
}

}  // namespace

std::shared_ptr<Membership> found_job(const Launch& launch, const Options& options) {
  StartClock clock(launch, options);
  const std::vector<Address> addresses = parse_addresses(launch.rendezvous);
  if (launch.is_replacement) {
    find_running_job(launch, options);
    return nullptr;
  }
  const auto is_running = [&] {
    return !wait_at(Door(launch.token, addresses, false), clock, launch).empty();
  };
  if (is_running()) return nullptr;

  const Binding binding = bind_for_job(launch, clock);
  Listening listening = listen_as(introduce_this_process(), launch.token, binding);
  std::vector<Message> cards;
  try {
    cards = meet_at_address(launch, listening.card, clock);
  } catch (const Error& error) {
    // A survivor may have taken the address just now.
    if (error.code() != ErrorCode::transport || !is_running()) throw;
  }
  if (cards.empty()) return nullptr;
  return std::make_shared<TcpMembership>(launch, options, binding, std::move(listening),
                                         view_of(1, cards));
}

std::shared_ptr<Membership> apply_to_job(const Launch& launch, const Options& options) {
  StartClock clock(launch, options, "the regroup");
  const std::vector<Message> cards = find_running_job(launch, options);
  const Binding binding = bind_for_job(launch, clock);
  return std::make_shared<TcpMembership>(launch, options, binding,
                                         listen_as(introduce_this_process(), launch.token, binding),
                                         view_of(0, cards));
}

}  // namespace repliq::detail
