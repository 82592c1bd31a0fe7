// Ranks are threads here, which meet through an all-gather in memory and talk over the loopback.

#include <barrier>
#include <functional>
#include <thread>

#include <gmock/gmock.h>

#include <repliq/repliq.hpp>

#include "net/tcp/handshake.hpp"
#include "net/tcp/join.hpp"

namespace repliq::detail {
namespace {

using ::testing::HasSubstr;

/// Returns what each rank threw, or nothing for it.
std::vector<std::string> run_as_ranks(int ranks, const std::function<void(int, Options)>& body) {
  std::barrier all_here(ranks);
  std::vector<std::string> parts(ranks);
  std::vector<std::string> errors(ranks);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto all_gather = [&, rank](const std::string& own) {
      parts[rank] = own;
      all_here.arrive_and_wait();
      std::vector<std::string> all = parts;
      all_here.arrive_and_wait();
      return all;
    };
    threads.emplace_back([&, rank, all_gather] {
      try {
        body(rank, {.devices = "host",
                    .shared_memory = false,
                    .log_level = LogLevel::off,
                    .all_gather = all_gather});
      } catch (const Error& error) {
        errors[rank] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

bool finishes(Request request) {
  for (int tries = 0; tries < 60'000 && !request.test(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return request.finished();
}

TEST(TcpRanks, OfAnyNumberAgreeGatherAndBroadcastFromAnyRoot) {
  for (const int ranks : {1, 2, 3, 5, 6, 7, 9}) {
    const auto errors = run_as_ranks(ranks, [&](int rank, const Options& options) {
      Context context(options);
      EXPECT_EQ(std::tuple(context.rank(), context.ranks(), context.nodes()),
                std::tuple(rank, ranks, 1));
      std::vector<std::string> expected;
      for (int other = 0; other < ranks; ++other) expected.emplace_back(other % 4, 'a' + other);
      EXPECT_EQ(context.all_gather(expected[rank]), expected);

      Store store(context, "test");
      const std::vector<int> own{rank};
      for (int root = 0; root < ranks; ++root) {
        store.broadcast({{"root", Array::borrow(own)}}, root);
        EXPECT_EQ(store.get("root").values<int>()[0], root);
        if (ranks > 1)
          EXPECT_THROW(rank == root ? store.hand_over(0) : static_cast<void>(store.sync()),
                       AgreedError);
      }
    });
    EXPECT_THAT(errors, ::testing::Each(""));
  }
}

TEST(TcpRanks, ATagThatNobodyReadsHoldsUpNoOther) {
  std::barrier both_done(2);
  const auto errors = run_as_ranks(2, [&](int rank, const Options& options) {
    std::vector<std::byte> large(64 << 20, std::byte(rank + 1));
    std::array small{std::byte(rank + 1)};
    const auto endpoint = join_over_tcp(resolve_launch(options), options);
    if (rank == 0) {
      const Request held_back = endpoint->send(large, 1, Tag::payload);
      EXPECT_TRUE(finishes(endpoint->send(small, 1, Tag::result)) && finishes(held_back));
    } else {
      EXPECT_TRUE(finishes(endpoint->receive(small, 0, Tag::result)));
      EXPECT_TRUE(finishes(endpoint->receive(large, 0, Tag::payload)));
      EXPECT_EQ(std::pair(small[0], large.back()), std::pair(std::byte(1), std::byte(1)));
    }
    both_done.arrive_and_wait();
  });
  EXPECT_THAT(errors, ::testing::Each(""));
}

TEST(TcpRanks, WithDifferentProtocolsAllSaySo) {
  const auto errors = run_as_ranks(3, [](int rank, const Options& options) {
    join_over_tcp(resolve_launch(options), options, rank == 2 ? 99 : protocol_version);
  });
  EXPECT_THAT(errors, ::testing::Each(HasSubstr("of repliq's protocol, and rank 2 version 99")));
}

TEST(TcpRanks, NeedOneTokenOrNone) {
  const auto errors_with = [](std::optional<std::string> second) {
    return run_as_ranks(2, [&](int rank, Options options) {
      options.token = rank == 0 ? "one" : second;
      const Context context(options);
    });
  };
  EXPECT_THAT(errors_with(" one\r\n"), ::testing::Each(""));
  EXPECT_THAT(errors_with("two"), ::testing::Contains(HasSubstr("has another token")));
  EXPECT_THAT(errors_with(std::nullopt), ::testing::Each(HasSubstr("rank 1 has none")));
}

TEST(Handshakes, AreCheckedBeforeTheyAreRead) {
  Reply reply;
  reply.cards = {"a", std::string(3, '\0')};
  const Message whole = encode(reply);
  EXPECT_EQ(decode<Reply>(whole, whole.size()).cards, reply.cards);
  EXPECT_THROW(decode<Reply>(whole, whole.size() - 1), Error);
  EXPECT_THROW(decode<Reply>(whole.substr(0, whole.size() / 2), whole.size()), Error);
  EXPECT_THROW(decode<Hello>("GET / HTTP/1.1\r\n\r\n", largest_hello), Error);
}

}  // namespace
}  // namespace repliq::detail
