#include "net/tcp/membership.hpp"

#include <condition_variable>
#include <mutex>

#include <asio/post.hpp>

#include "core/ranges.hpp"
#include "core/thread_pool.hpp"
#include "net/membership/agreement.hpp"
#include "net/membership/fork_fence.hpp"
#include "net/membership/heartbeat.hpp"
#include "net/membership/verdicts.hpp"
#include "net/tcp/door.hpp"
#include "net/tcp/endpoint.hpp"
#include "net/tcp/heartbeat_links.hpp"

namespace repliq::detail {
namespace {

using namespace std::chrono_literals;
using Standing = Agreement::Standing;

/// A peer is suspected after this many ticks of silence. Counting ticks, and not time, keeps a
/// pause of this process's own off the peer's account.
constexpr int ticks_of_silence = 16;

std::int64_t stamp_of(Clock::time_point time) { return time.time_since_epoch().count(); }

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
      agreement_.get_ready();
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
    return agreement_.has_ready_applicants();
  }

  std::vector<Message> ask_members(const Message& question) override {
    std::vector<Message> answers;
    const auto all_have_answered = [&] {
      Lock lock(mutex_);
      changed_.wait_for(lock, 20ms);
      if (out_) throw FatalError(*out_);
      const auto members = agreement_.members_in_reach();
      if (!members) return false;
      answers.clear();
      for (const ProcessId member : *members) {
        Contact& contact = contacts_[member];
        if (contact.note) answers.push_back(*contact.note);
        if (std::exchange(contact.was_asked, true)) continue;
        contact.note_to_send = question;
        flush_soon();
      }
      return answers.size() == members->size();
    };
    StartClock(launch_, options_, "the newcomer's question").wait(all_have_answered, [] {
      return "the members to answer";
    });
    return answers;
  }
  std::map<std::uint64_t, Message> questions() const override {
    const Lock lock(mutex_);
    std::map<std::uint64_t, Message> all;
    for (const Member& applicant : out_ ? std::vector<Member>() : agreement_.applicants()) {
      const auto contact = contacts_.find(applicant.id);
      if (contact == contacts_.end()) continue;
      if (const std::optional<Message>& note = contact->second.note) all[applicant.id] = *note;
    }
    return all;
  }
  void answer(std::uint64_t applicant, Message text) override {
    const Lock lock(mutex_);
    const auto contact = contacts_.find(applicant);
    if (contact == contacts_.end()) return;
    contact->second.note_to_send = std::move(text);
    flush_soon();
  }
  std::string own_host() const override {
    const Lock lock(mutex_);
    return decode<Card>(agreement_.own().self.card, largest_hello).address;
  }

  bool is_out() const override {
    const Lock lock(mutex_);
    return out_.has_value();
  }

  void confirm(bool strict, std::string_view action) override {
    const Clock::time_point since =
        Clock::now() - (strict ? Clock::duration() : launch_.heartbeat_timeout / 2);
    if (fence_.is_in_child()) {
      if (fence_.is_vouched_for(since, launch_.heartbeat_timeout)) return;
      throw FatalError(ErrorCode::rank_lost,
                       fmt::format("cannot {}: the rank that this process was forked from is no "
                                   "longer in its job",
                                   action));
    }
    Lock lock(mutex_);
    while (!is_winding_up_ && !is_vouched_for(since)) {
      if (out_) {
        throw FatalError(out_->code(), fmt::format("cannot {}: {}", action, out_->what()),
                         out_->ranks());
      }
      ask_for_echoes();
      const std::uint64_t epoch = epoch_;
      changed_.wait_for(lock, 100ms, [&] { return epoch != epoch_ || is_vouched_for(since); });
    }
  }

  void wind_up() noexcept override {
    close_door();
    const Lock lock(mutex_);
    is_winding_up_ = !out_;
    if (is_winding_up_) fence_.wind_up();
  }

  void leave(const FatalError& cause) noexcept override {
    close_door();
    Lock lock(mutex_);
    if (std::exchange(has_left_, true)) return;
    if (!out_) out_ = cause;
    fence_.note_out();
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
    /// The question or the answer that has come from it.
    std::optional<Message> note;
    std::optional<Message> note_to_send;
    bool was_asked = false;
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

  // The callers of the functions from here to `report` hold the mutex.

  /// No view can have been chosen while a majority had not stopped.
  bool is_vouched_for(Clock::time_point since) const {
    return !out_ && agreement_.view().is_majority([&](ProcessId id) {
      const Standpoint* said = agreement_.standpoint_of(id);
      const auto contact = contacts_.find(id);
      return said != nullptr && !said->has_stopped &&
             (said == &agreement_.own() ||
              (contact != contacts_.end() && contact->second.echo >= stamp_of(since)));
    });
  }
  void ask_for_echoes() {
    for (auto& [id, contact] : contacts_) contact.is_due = contact.is_urgent = true;
    flush_soon();
  }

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
    if (out_) fence_.note_out();
    if (const auto since = fence_.poll(); since && is_vouched_for(*since)) fence_.vouch(*since);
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
    if (fence_.poll()) ask_for_echoes();
    flush_soon();
  }

  std::optional<Message> next_for(ProcessId peer) override {
    const Lock lock(mutex_);
    Contact& contact = contacts_[peer];
    const bool has_news = contact.revision_sent != agreement_.revision();
    if (!std::exchange(contact.is_due, false) && !has_news && !contact.note_to_send)
      return std::nullopt;
    contact.revision_sent = agreement_.revision();
    const Standpoint& own = agreement_.own();
    return write_heartbeat({stamp_of(Clock::now()), own.has_stopped || out_ ? 0 : contact.stamp,
                            std::exchange(contact.is_urgent, false),
                            has_news ? std::optional(own) : std::nullopt,
                            std::exchange(contact.note_to_send, {})});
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
    if (heartbeat.note) contact.note = std::move(heartbeat.note);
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
  ForkFence fence_;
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

}  // namespace

std::shared_ptr<Membership> make_tcp_membership(const Launch& launch, const Options& options,
                                                const Binding& binding, Listening listening,
                                                View known) {
  return std::make_shared<TcpMembership>(launch, options, binding, std::move(listening),
                                         std::move(known));
}

}  // namespace repliq::detail
