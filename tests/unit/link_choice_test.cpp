#include "codec/link_choice.hpp"

#include "group/transport_choice.hpp"
#include "support/values.hpp"

namespace repliq::test {
namespace {

/// A link and a codec of chosen speeds, on a clock of their own.
struct ModelLink {
  /// Sends 4 GiB, and returns the time that took over the time of the better fixed choice.
  double regret(bool has_base = true) {
    const double raw_seconds = chunk / rate;
    const double coded_seconds = std::max(chunk * cost, share * raw_seconds);
    double total = 0;
    for (int index = 0; index < 1024; ++index) {
      const bool coded = choice.codes(has_base);
      choice.note_choice(has_base, coded, chunk);
      const bool is_timed = choice.note_departure(!coded, chunk, now);
      total += coded ? coded_seconds : raw_seconds;
      now += std::chrono::duration_cast<detail::Clock::duration>(
          std::chrono::duration<double>(coded ? coded_seconds : raw_seconds));
      if (is_timed) choice.note_arrival(chunk, now);
      if (coded)
        choice.note_coding(has_base, chunk, static_cast<std::size_t>(share * chunk), chunk * cost);
    }
    return total / (1024 * std::min(raw_seconds, coded_seconds));
  }

  static constexpr std::size_t chunk = 4 * mebibyte;
  double rate;
  double cost;
  double share;
  detail::LinkChoice choice{Deltas::automatic, true, 2};
  detail::Clock::time_point now{};
};

TEST(LinkChoice, CodesOnASlowLinkAndNotOnAFastOne) {
  for (const double rate : {1e8, 5e9}) {
    ModelLink link{rate, 1e-9, 0.7};
    EXPECT_LT(link.regret(false), 1.03) << rate;
    link.share = 0.3;
    EXPECT_LT(link.regret(), 1.03) << rate;
    EXPECT_EQ(link.choice.rate() > 1e9, rate > 1e9);
  }
}

TEST(LinkChoice, SoonTimesALinkThatHasCarriedOnlySteps) {
  ModelLink link{12e9, 1e-9, 0.007};
  link.regret();
  EXPECT_LT(link.regret(), 1.03);
}

TEST(LinkChoice, FollowsALinkOrACodecThatChanges) {
  ModelLink link{1e8, 1e-9, 0.35};
  link.regret(false);
  for (const auto& [rate, cost] : {std::pair(4e9, 1e-9), {4e9, 5e-11}, {1e8, 1e-9}, {1e8, 5e-8}}) {
    link.rate = rate;
    link.cost = cost;
    for (int round = 0; round < 2; ++round) link.regret();
    EXPECT_LT(link.regret(), 1.06) << rate << " " << cost;
  }
}

TEST(LinkChoice, OneSlowChunkOrOneSlowStretchChangesNothing) {
  ModelLink slow{1e8, 1e-9, 0.01};
  slow.regret(false);
  slow.regret();
  slow.choice.note_coding(true, ModelLink::chunk, 1000, 10);
  EXPECT_TRUE(slow.choice.codes(true));

  ModelLink fast{4e9, 1e-9, 0.3};
  fast.regret();
  ASSERT_TRUE(fast.choice.note_departure(true, 8 * mebibyte, fast.now));
  fast.choice.note_arrival(8 * mebibyte, fast.now + std::chrono::seconds(10));
  EXPECT_GT(fast.choice.rate(), 3e9);
}

TEST(LinkChoice, PayloadsThatArriveTogetherDoNotMakeALinkSeemFast) {
  ModelLink link{};
  for (int round = 0; round < 3; ++round) {
    for (int chunk = 0; chunk < 10; ++chunk) link.choice.note_departure(true, link.chunk, link.now);
    link.now += std::chrono::seconds(1);
    for (int chunk = 0; chunk < 10; ++chunk)
      link.choice.note_arrival(link.chunk, link.now += std::chrono::microseconds(1));
  }
  EXPECT_NEAR(link.choice.rate(), 10.0 * link.chunk, 2.0 * link.chunk);
}

TEST(LinkChoice, KeepsNoBasesForALinkThatNoStepsCouldBeat) {
  ModelLink link{4e10, 1e-10, 0.01};
  EXPECT_TRUE(link.choice.wants_bases());
  link.regret(false);
  EXPECT_FALSE(link.choice.wants_bases());
}

TEST(LinkChoice, ObeysItsSetting) {
  using detail::LinkChoice;
  EXPECT_TRUE(LinkChoice(Deltas::always, false, 1).codes(false));
  EXPECT_FALSE(LinkChoice(Deltas::off, true, 1).codes(true));
  EXPECT_FALSE(LinkChoice(Deltas::automatic, false, 1).codes(true));
  EXPECT_TRUE(LinkChoice(Deltas::automatic, true, 1).codes(true));
}

TEST(TransportChoice, LeavesNcclOnlyWhileStepsAreFaster) {
  detail::TransportChoice choice;
  // Returns how many of a thousand pushes of 1 GB were coded.
  const auto coded_pushes = [&](double nccl_seconds, double coded_seconds) {
    int count = 0;
    for (int push = 0; push < 1000; ++push) {
      const bool coded = choice.codes();
      choice.note_push(coded, 1'000'000'000, coded ? coded_seconds : nccl_seconds);
      count += coded ? 1 : 0;
    }
    return count;
  };
  EXPECT_EQ(coded_pushes(0.03, 0.2), 0);
  EXPECT_FALSE(choice.wants_bases());
  EXPECT_GT(coded_pushes(1, 0.2), 990);
  choice.note_push(true, 1'000'000'000, 30);
  EXPECT_GT(coded_pushes(1, 0.2), 990);
  EXPECT_THAT(coded_pushes(1, 3), AllOf(::testing::Gt(1), ::testing::Lt(8)));
  EXPECT_GT(coded_pushes(1, 0.2), 650);
  coded_pushes(0.03, 0.2);
  EXPECT_EQ(coded_pushes(0.03, 0.2), 0);
}

}  // namespace
}  // namespace repliq::test
