// Clients that break the rules, with and without the token.

#include <random>

#include <arpa/inet.h>
#include <sys/socket.h>

#include "core/unique_handle.hpp"
#include "follow/fixture.hpp"
#include "model/manifest.hpp"
#include "net/mailbox.hpp"
#include "net/mesh.hpp"
#include "replication/messages.hpp"

namespace repliq::test {
namespace {

namespace schema = detail::schema;

/// Has the token and a link, and says whatever it is told to. It takes no payload off its socket.
class Rogue {
 public:
  explicit Rogue(const std::string& address) {
    mesh_->connect(1, address);
    EXPECT_TRUE(eventually([&] { return !mesh_->take_changes().empty(); }));
  }
  ~Rogue() {
    mesh_->close(true);
    mailbox_.advance();
  }
  Rogue(const Rogue&) = delete;
  Rogue& operator=(const Rogue&) = delete;

  void say(const detail::Message& message) { mailbox_.send(1, message); }
  /// Joins as a follower, and returns the id of the store's first pack.
  std::uint64_t learn_pack() {
    say(detail::write_message(schema::ReportT{}));
    std::uint64_t pack = 0;
    EXPECT_TRUE(eventually([&] {
      mailbox_.advance();
      while (const auto message = mailbox_.take()) {
        const detail::MessageBody body = detail::read_message(message->text, {1, 1, 0});
        if (const auto* news = body.AsAnnouncement())
          pack = detail::verified<schema::Manifest>(news->manifest)->packs()->Get(0)->id();
      }
      return pack != 0;
    }));
    return pack;
  }
  void ask_for(std::uint64_t pack, std::uint64_t bytes, schema::Path path = schema::Path::network) {
    say(detail::write_message(
        detail::FetchRequest{{}, ++tickets_, path, false, 0, {{pack, 0, bytes, 0}}, "", false}));
  }
  detail::Outcome outcome() {
    std::optional<detail::Outcome> found;
    EXPECT_TRUE(eventually([&] {
      mailbox_.advance();
      if (const auto message = found ? std::nullopt : mailbox_.take())
        found =
            detail::read_message(message->text, {1, 1, 0}).AsFetchReply()->parts.at(0).outcome();
      return found.has_value();
    }));
    return found.value();
  }

 private:
  std::unique_ptr<detail::Mesh> mesh_ =
      detail::make_mesh({.token = token, .name = "rogue", .wake = [] {}});
  detail::Mailbox mailbox_{*mesh_, detail::Tag::replication};
  std::uint64_t tickets_ = 0;
};

class Rogues : public FollowTest {
 protected:
  static constexpr std::size_t size = 4 * mebibyte;

  void start(const ServeOptions& options = {}) {
    commit({"secret name"}, size, 1);
    serve(options);
    healthy = follow(address, usual());
  }
  bool is_listed(std::string_view name) {
    return std::ranges::count(store().status().followers, name, &FollowerStatus::name) > 0;
  }
  void expect_no_harm() {
    const std::uint64_t version = commit({"secret name"}, size, 2);
    ASSERT_TRUE(healthy.value().wait_for(version, 60s));
    EXPECT_TRUE(holds(healthy.value().context(), healthy.value(), "secret name", pattern(size, 2)));
  }
  detail::Descriptor connect_plainly() const {
    detail::Descriptor client(socket(AF_INET, SOCK_STREAM, 0));
    const auto port = static_cast<std::uint16_t>(std::stoi(address.substr(address.find(':') + 1)));
    const sockaddr_in place{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    EXPECT_EQ(connect(client.get(), reinterpret_cast<const sockaddr*>(&place), sizeof place), 0);
    return client;
  }
  static std::size_t descriptors() {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  }

  std::optional<Follower> healthy;
};

TEST_F(Rogues, AWrongTokenLearnsNothing) {
  start();
  Options options = usual();
  options.token = "another";
  for (const Error& error : {thrown_by([&] { follow(address, options); }),
                             thrown_by([&] { ask_status(address, "another"); })}) {
    EXPECT_EQ(error.code(), ErrorCode::mismatch);
    EXPECT_THAT(error.what(),
                AllOf(HasSubstr("has another token"), ::testing::Not(HasSubstr("secret name"))));
  }
  EXPECT_EQ(store().status().followers.size(), 1);
}

TEST_F(Rogues, HundredsThatIdleTrickleOrSendNonsenseHoldFewDescriptors) {
  start();
  const std::size_t before = descriptors();
  std::vector<detail::Descriptor> clients;
  for (std::size_t count = 0; count < 400; ++count) {
    const int client = clients.emplace_back(connect_plainly()).get();
    // Nothing, the start of a TLS record, and noise.
    const std::array<Bytes, 3> words{Bytes(), Bytes{22, 3, 1, 16}, pattern(2000, count)};
    const Bytes& said = words[count % 3];
    EXPECT_EQ(send(client, said.data(), said.size(), MSG_NOSIGNAL), std::ssize(said));
  }
  EXPECT_EQ(follow(address, apart()).version(), 1);
  expect_no_harm();
  EXPECT_TRUE(eventually([&] { return descriptors() <= before + clients.size() + 128 + 8; }));
}

TEST_F(Rogues, OneThatTalksNonsenseLosesOnlyItsOwnLink) {
  start();
  const std::vector<std::function<void(Rogue&)>> offences{
      [](Rogue& rogue) { rogue.say("nonsense"); },
      [](Rogue& rogue) { rogue.say(std::string(mebibyte, 'x')); },
      [](Rogue& rogue) { rogue.say(detail::write_message(detail::FetchReply{})); },
      [](Rogue& rogue) { rogue.ask_for(rogue.learn_pack(), size, schema::Path::loan); },
      [](Rogue& rogue) { rogue.ask_for(rogue.learn_pack(), size, schema::Path::exported); },
      [](Rogue& rogue) { rogue.ask_for(rogue.learn_pack(), 2 * size); },
      [](Rogue& rogue) {
        const std::uint64_t pack = rogue.learn_pack();
        for (int count = 0; count < 1000; ++count) rogue.ask_for(pack, size);
      }};
  for (const auto& offend : offences) {
    Rogue rogue(address);
    ASSERT_TRUE(eventually([&] { return is_listed("rogue"); }));
    offend(rogue);
    EXPECT_TRUE(eventually([&] { return !is_listed("rogue"); }));
  }
  EXPECT_EQ(store().status().evictions, 0);
  expect_no_harm();
}

TEST_F(Rogues, ReportsOfVersionsThatNeverWereHoldNothing) {
  start();
  Rogue rogue(address);
  std::mt19937_64 random(1);
  const auto any = [&] { return random() >> random() % 64; };
  for (int count = 0; count < 300; ++count) {
    rogue.say(detail::write_message(schema::ReportT{{},
                                                    any(),
                                                    any(),
                                                    any(),
                                                    any(),
                                                    any() % 2 == 0,
                                                    {any(), any()},
                                                    any() % 2 == 0,
                                                    {any()},
                                                    {any()}}));
    rogue.say(detail::write_message(schema::AnnouncementT{}));
    if (count % 30 == 0) commit({"secret name"}, size, count);
  }
  rogue.say(detail::write_message(schema::ReportT{{}, 0, 0, ~0UL, ~0UL, false, {}, false, {}, {}}));
  expect_no_harm();
  EXPECT_EQ(store().version(), 12);
  EXPECT_TRUE(eventually([&] { return live_bytes() == size; }));
}

TEST_F(Rogues, AnotherStoreOfTheServerIsOutOfReach) {
  start();
  Store other(server.value().context, "other", {.mode = Sync::lazy});
  const Bytes values = pattern(size, 1);
  other.set("w", Array::borrow(values));
  const std::uint64_t foreign = Rogue(other.serve("127.0.0.1:0")).learn_pack();
  Rogue rogue(address);
  const std::uint64_t own = rogue.learn_pack();
  rogue.ask_for(foreign, 256);
  EXPECT_EQ(rogue.outcome(), detail::Outcome::missing);
  rogue.ask_for(own, 256);
  EXPECT_EQ(rogue.outcome(), detail::Outcome::sent);
}

TEST_F(Rogues, OneThatNeverReadsIsEvictedAlthoughItSpeaks) {
  start({.lease = 1s});
  Rogue rogue(address);
  const std::uint64_t pack = rogue.learn_pack();
  for (int count = 0; count < 16; ++count) rogue.ask_for(pack, size);
  expect_no_harm();
  EXPECT_TRUE(eventually([&] {
    rogue.say(detail::write_message(schema::ProgressT{}));
    return !is_listed("rogue");
  }));
  EXPECT_GE(store().status().evictions, 1);
  EXPECT_TRUE(eventually([&] { return live_bytes() == size; }));
}

}  // namespace
}  // namespace repliq::test
