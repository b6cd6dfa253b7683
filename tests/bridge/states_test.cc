#include <gmock/gmock.h>

#include <initializer_list>
#include <set>
#include <vector>

#include "bridge/coordinator/run_states.h"
#include "bridge/sidecar/session_states.h"

namespace unstick {
namespace {

template <typename Rules>
StateMachine<Rules> Following(
    std::initializer_list<typename Rules::Event> events) {
  StateMachine<Rules> machine;
  for (const auto event : events) machine.Apply(event);
  return machine;
}

// Which of `events` it would take next.
template <typename Rules>
std::vector<typename Rules::Event> TakenOf(
    const std::vector<typename Rules::Event>& events,
    StateMachine<Rules> machine) {
  std::vector<typename Rules::Event> taken;
  for (const auto event : events) {
    StateMachine<Rules> copy = machine;
    if (copy.Accept(event)) {
      taken.push_back(event);
    } else {
      EXPECT_EQ(copy.get(), machine.get());
    }
  }
  return taken;
}

template <typename Rules>
class TransitionsTest : public ::testing::Test {};
using AllRules =
    ::testing::Types<RunRules, RankRules, PublishRules, SubscribeRules>;
TYPED_TEST_SUITE(TransitionsTest, AllRules);

TYPED_TEST(TransitionsTest, EachCanBeReachedAndNoneHidesAnother) {
  std::set reached = {TypeParam::kStart};
  for (size_t known = 0;
       std::exchange(known, reached.size()) != reached.size();) {
    for (const auto& one : TypeParam::kTransitions) {
      if (reached.contains(one.from)) reached.insert(one.to);
    }
  }
  std::set<std::pair<typename TypeParam::State, typename TypeParam::Event>>
      seen;
  for (const auto& one : TypeParam::kTransitions) {
    EXPECT_TRUE(reached.contains(one.from));
    EXPECT_TRUE(seen.emplace(one.from, one.event).second);
  }
}

TEST(StatesTest, ARunHasOneDraftAndStandsStillWhileItWrites) {
  using ::testing::ElementsAre;
  using enum RunRules::Event;
  const auto next = [](std::initializer_list<RunRules::Event> past) {
    return TakenOf({kOpen, kCommit, kRefuse, kWrite, kWritten},
                   Following<RunRules>(past));
  };
  EXPECT_THAT(next({}), ElementsAre(kOpen, kWrite));
  EXPECT_THAT(next({kWrite}), ElementsAre(kWritten));
  EXPECT_THAT(next({kOpen, kWrite}), ElementsAre(kWritten));
  EXPECT_THAT(next({kOpen, kWrite, kWritten}),
              ElementsAre(kCommit, kRefuse, kWrite));
  EXPECT_THAT(next({kOpen, kRefuse}), ElementsAre(kOpen, kWrite));
}

TEST(StatesTest, ARankReportsOnceInADraftAndNeverComesBack) {
  using ::testing::ElementsAre;
  using enum RankRules::Event;
  const auto next = [](std::initializer_list<RankRules::Event> past) {
    return TakenOf({kArrive, kTurnAway, kOpen, kReport, kClose, kLeave},
                   Following<RankRules>(past));
  };
  EXPECT_THAT(next({kArrive}), ElementsAre(kTurnAway, kOpen, kLeave));
  EXPECT_THAT(next({kArrive, kOpen}), ElementsAre(kReport, kClose));
  EXPECT_THAT(next({kArrive, kOpen, kReport}), ElementsAre(kClose));
  EXPECT_THAT(next({kArrive, kOpen, kClose}), ElementsAre(kArrive, kLeave));
  EXPECT_THAT(next({kLeave}), ElementsAre());
}

TEST(StatesTest, APublisherJoinsAndThenSendsStepsWhichMayBeRefused) {
  using ::testing::ElementsAre;
  using enum PublishRules::Event;
  const auto next = [](std::initializer_list<PublishRules::Event> past) {
    return TakenOf({kJoin, kBegin, kChunk, kFinish},
                   Following<PublishRules>(past));
  };
  EXPECT_THAT(next({}), ElementsAre(kJoin));
  EXPECT_THAT(next({kJoin, kRefused}), ElementsAre(kJoin));
  EXPECT_THAT(next({kJoin, kGranted, kBegin, kRefused}), ElementsAre(kBegin));
  EXPECT_THAT(next({kJoin, kGranted, kBegin, kGranted, kChunk}),
              ElementsAre(kChunk, kFinish));
  EXPECT_THAT(next({kJoin, kGranted, kBegin, kGranted, kFinish}),
              ElementsAre(kBegin));
}

TEST(StatesTest, ASubscriberEndsOneLoadBeforeItAsksForAnythingElse) {
  using ::testing::ElementsAre;
  using enum SubscribeRules::Event;
  const auto next = [](std::initializer_list<SubscribeRules::Event> past) {
    return TakenOf(
        {kOpen, kLoad, kDeclare, kReport, kBatchTaken, kAcknowledge, kEndParts},
        Following<SubscribeRules>(past));
  };
  EXPECT_THAT(next({kOpen, kRefused}), ElementsAre(kOpen));
  EXPECT_THAT(next({kOpen, kGranted, kLoad, kAnswer}),
              ElementsAre(kLoad, kDeclare, kReport));
  EXPECT_THAT(next({kOpen, kGranted, kLoad, kLendBatch}),
              ElementsAre(kBatchTaken));
  // What was wrong is sent again.
  EXPECT_THAT(next({kOpen, kGranted, kLoad, kSendLastBatch, kAcknowledge,
                    kSendLastBatch}),
              ElementsAre(kAcknowledge));
  EXPECT_THAT(next({kOpen, kGranted, kLoad, kSendLastBatch, kAcknowledge,
                    kConfirmPart}),
              ElementsAre(kLoad, kDeclare, kReport, kEndParts));
}

TEST(StatesDeathTest, ATransitionThatIsNotListedEndsTheProcessAndSaysWhich) {
  StateMachine<RunRules> run;
  EXPECT_DEATH(run.Apply(RunRules::kCommit),
               "a run in state 0 cannot take event 1");
}

}  // namespace
}  // namespace unstick
