#include "bridge/rounds/round_watch.h"

#include <gtest/gtest.h>

namespace unstick::testing {
namespace {

// A trainer sends to a relay, and that to the last. The peer timeout is 10 s.
class RoundWatchTest : public ::testing::Test {
 protected:
  using Hop = RoundWatch::Hop;

  static CompiledSchedule Chain() {
    CompiledSchedule chain;
    chain.parts["trainer"] = {{}, {"relay"}, ""};
    chain.parts["relay"] = {{}, {"trainer", "last"}, "trainer"};
    chain.parts["last"] = {{}, {"relay"}, "relay"};
    chain.request.receivers = {{{"relay", 1}, nullptr}, {{"last", 1}, nullptr}};
    chain.schedule.sizes = {0, 10'000'000'000};
    return chain;
  }

  static Clock::time_point At(int second) {
    return Clock::time_point(std::chrono::seconds(second));
  }

  void Work(const std::string& id, uint64_t work, int second) {
    v1::Progress progress;
    progress.set_work(work);
    EXPECT_FALSE(watch_.TakeProgress(id, progress, At(second)));
  }

  // The relay's heartbeat.
  std::optional<Hop> Relay(uint64_t sent, uint64_t backlog, int second) {
    v1::Progress progress;
    progress.set_work(1 + second);
    v1::Progress::Hop& hop = *progress.add_hops();
    hop.set_peer(1);
    hop.set_sent(sent);
    hop.set_backlog(backlog);
    return watch_.TakeProgress("relay", progress, At(second));
  }

  const Hop last_hop_ = {"relay", "last"};
  const CompiledSchedule schedule_ = Chain();
  RoundWatch watch_{schedule_, 10, At(0)};
};

TEST_F(RoundWatchTest, AHopThatFallsFarBehindIsSlowAfterHalfATimeout) {
  for (int t = 1; t <= 5; ++t) EXPECT_FALSE(Relay(10 * t, 90 * t, t));
  EXPECT_EQ(Relay(60, 540, 6), last_hop_);
}

TEST_F(RoundWatchTest, SoIsOneThatWasFastAtFirst) {
  for (int t = 1; t <= 101; ++t) ASSERT_FALSE(Relay(1000 * t, 500, t));
  for (int t = 1; t < 5; ++t) EXPECT_FALSE(Relay(101'000 + t, 500, 101 + t));
  EXPECT_EQ(Relay(101'005, 500, 106), last_hop_);
}

TEST_F(RoundWatchTest, ALongTransferOverEvenlySlowLinksIsHealthy) {
  for (int t = 1; t < 1000; ++t) {
    ASSERT_FALSE(Relay(t, 14, t));
    ASSERT_FALSE(watch_.Stalled(10, At(t + 1)));
  }
}

TEST_F(RoundWatchTest, ABacklogFromSettingUpOrFromABurstIsNotSlowness) {
  for (int t = 1; t <= 20; ++t) ASSERT_FALSE(Relay(0, 50 * t, t));
  for (int t = 1; t <= 10; ++t) {
    ASSERT_FALSE(Relay(100 * t, 1000 - 100 * t, 20 + t));
  }
  EXPECT_FALSE(watch_.Stalled(10, At(39)));
  EXPECT_FALSE(Relay(1001, 5000, 60));
}

TEST_F(RoundWatchTest, ABacklogThatStandsStillIsAStallThoughOthersWork) {
  for (int t = 1; t <= 11; ++t) {
    EXPECT_FALSE(watch_.Stalled(10, At(t - 1)));
    EXPECT_FALSE(Relay(5, 100 * t, t));
  }
  EXPECT_EQ(watch_.Stalled(10, At(11)), last_hop_);
}

TEST_F(RoundWatchTest, IfNothingMovesTheReceiverThatHasLeastIsNamed) {
  for (const int second : {1, 9}) {  // The same figures again are no progress.
    Work("trainer", 1, second);
    Work("relay", 9, second);
    Work("last", 3, second);
  }
  EXPECT_FALSE(watch_.Stalled(10, At(10)));
  EXPECT_EQ(watch_.Stalled(10, At(11)), last_hop_);
  watch_.NoteDone("last", At(11));
  EXPECT_FALSE(watch_.Stalled(10, At(20)));
  EXPECT_EQ(watch_.Stalled(10, At(21)), (Hop{"trainer", "relay"}));
  for (const char* id : {"trainer", "relay"}) watch_.NoteDone(id, At(21));
  Work("last", 4, 22);  // A heartbeat that comes late.
  EXPECT_TRUE(watch_.IsOver());
  EXPECT_FALSE(watch_.Stalled(10, At(1000)));
}

TEST_F(RoundWatchTest, SettingUpLargeBuffersIsGivenTime) {
  for (const char* id : {"trainer", "relay"}) Work(id, 1, 1);
  EXPECT_EQ(watch_.Patience(), 30);
  Work("last", 1, 2);
  EXPECT_EQ(watch_.Patience(), 10);
}

TEST_F(RoundWatchTest, StragglingIsJudgedByTheFirstReceiversTime) {
  watch_.NoteDone("trainer", At(1));
  EXPECT_FALSE(watch_.IsStraggling(At(99)));
  watch_.NoteDone("relay", At(100));
  EXPECT_FALSE(watch_.IsStraggling(At(125)));
  EXPECT_TRUE(watch_.IsStraggling(At(126)));

  RoundWatch quick(schedule_, 10, At(0));
  quick.NoteDone("relay", At(1));
  EXPECT_FALSE(quick.IsStraggling(At(3)));
  EXPECT_TRUE(quick.IsStraggling(At(4)));
}

}  // namespace
}  // namespace unstick::testing
