// The pure rules of bridge/engines.
#include <random>

#include "bridge/engines/policy.h"
#include "bridge/engines/reports.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

using ::testing::ElementsAre;

TEST(UrlTest, HasOneSpelling) {
  for (const auto& [given, wanted] :
       {std::pair("localhost:8000", "http://localhost:8000"),
        {"HTTP://LocalHost:8000/v1/", "http://localhost:8000"},
        {"https://engine.example", "https://engine.example:443"},
        {"http://[::1]:80/pool/a/v1", "http://[::1]:80/pool/a"}}) {
    const absl::StatusOr<Url> url = ParseUrl(given);
    ASSERT_OK(url);
    EXPECT_EQ(url->ToString(), wanted);
  }
  for (const char* bad : {"", "engine", "unix:/a", "http://a:0", "a:65536",
                          "a:1/b c", "a:1?b", "a:1\r\nHost: b"}) {
    EXPECT_TRUE(FailsWith(ParseUrl(bad), "is not a URL")) << bad;
  }
}

TEST(NameMapTest, CoversAliasesAndRefusesClashes) {
  const SavedModel model = *SavedModel::Of(
      Manifest({{.name = "embed", .shape = {1}, .aliases = {"head"}},
                {.name = "q.base_layer.w", .shape = {1}}}),
      {});
  v1::EngineSpec spec;
  spec.add_skip("^head$");
  spec.add_rename()->set_pattern(R"(\.base_layer)");
  EXPECT_EQ(MapNames(spec, model)->changes,
            (decltype(NameMap::changes){{"head", std::nullopt},
                                        {"q.base_layer.w", "q.w"}}));

  spec.add_rename()->set_pattern(".*");
  spec.mutable_rename(1)->set_replacement("w");
  EXPECT_TRUE(FailsWith(MapNames(spec, model), "both 'embed' and 'q."));
  spec.add_skip(".");
  EXPECT_TRUE(FailsWith(MapNames(spec, model), "skip every tensor"));
}

TEST(ReportsTest, PipelineStagesAddUp) {
  Update update;
  update.version.set_number(3);
  update.shipment = std::make_shared<Shipment>(Shipment{
      nullptr,
      *SavedModel::Of(Manifest({{"a", {1}}, {"b", {1}}, {"c", {1}}}), {}),
      {}});
  Reports reports;
  for (const uint32_t rank : {0, 1}) reports[rank].set_version(3);
  reports[0].set_read_back(2);
  reports[0].add_unmatched("c");
  reports[1].add_received("c");
  reports[1].add_unmatched("a");
  reports[1].add_unmatched("b");
  const absl::StatusOr<Proof> proof = JudgeLoad(reports, update, {});
  ASSERT_OK(proof);
  EXPECT_EQ(proof->read_back, 2);
  EXPECT_THAT(proof->received, ElementsAre("c"));

  reports[0].set_read_back(1);
  EXPECT_TRUE(FailsWith(JudgeLoad(reports, update, {}), "2 of 3 tensors"));
  reports[0].add_unmatched("b");
  EXPECT_TRUE(FailsWith(JudgeLoad(reports, update, {}), "no place for 'b'"));
}

TEST(ReportsTest, AnAnswerToAnEarlierOrderDoesNotCount) {
  std::vector<Subscribers::Entry> rows(2);
  rows[0].second.set_world_size(2);
  rows[0].second.mutable_report()->set_request("new");
  rows[1].second.set_rank(1);
  rows[1].second.mutable_report()->set_request("old");
  EXPECT_TRUE(FailsWith(ReportsFor("new", 0, rows), "from rank 1"));
  EXPECT_TRUE(FailsWith(ReportsFor("newer", 0, rows), "from rank 0"));
}

TEST(PolicyTest, AVersionIsBelievedOnlyWhileNothingSpeaksAgainstIt) {
  for (int bits = 0; bits < 24; ++bits) {
    EngineReading reading = {.asleep = (bits & 1) != 0,
                             .paused = (bits & 2) != 0};
    if (bits >= 8) reading.label = bits >= 16 ? "5" : "default";
    const bool was_away = (bits & 4) != 0;
    Belief belief = {.held = 5, .away = was_away};
    const bool kept = Revise(belief, reading).empty();
    EXPECT_EQ(kept, !reading.asleep &&
                        (reading.label ? reading.label == "5" : !was_away));
    EXPECT_EQ(belief.held, kept ? 5 : 0);
    // With or without weights to give, it must not go on answering.
    for (const uint64_t available : {0, 5}) {
      const Action action = NextAction(belief, {.available = available});
      EXPECT_EQ(action == Action::kPause,
                !kept && !reading.asleep && !reading.paused);
      EXPECT_TRUE(!reading.asleep || action == Action::kRest);
    }
  }
}

TEST(PolicyTest, ServingMakesUpItsShareOfTheTime) {
  EXPECT_EQ(SecondsToServe(2, 0.75), 6);
  EXPECT_EQ(SecondsToServe(2, 0.5), 2);
  EXPECT_EQ(SecondsToServe(2, 0), 0);
  EXPECT_GT(After(SecondsToServe(100, 1 - 1e-15)), After(3600));
}

TEST(PolicyTest, OnlyAnEngineThatServesAndIsNotAwaitedIsSpaced) {
  const Belief serving = {.held = 5};
  const Outlook early = {.available = 9, .share_served = false};
  EXPECT_EQ(NextAction(serving, early), Action::kSpotCheck);
  EXPECT_EQ(NextAction(serving, {.available = 9}), Action::kUpdate);
  EXPECT_EQ(NextAction({}, early), Action::kUpdate);
  EXPECT_EQ(
      NextAction({.held = 5, .unfit = true, .last = {.paused = true}}, early),
      Action::kUpdate);

  Outlook outlook = early;
  outlook.audit_due = true;
  outlook.awaited = 5;
  EXPECT_EQ(NextAction(serving, outlook), Action::kAudit);
  outlook.awaited = 6;
  EXPECT_EQ(NextAction(serving, outlook), Action::kUpdate);
}

TEST(PolicyTest, AFailedPauseIsEndedOnlyIfTheEngineWasServing) {
  const EngineReading paused = {.paused = true, .label = "5"};
  const auto next = [](Belief belief,
                       const std::vector<EngineReading>& readings) {
    for (const EngineReading& reading : readings) Revise(belief, reading);
    return NextAction(belief, {});
  };
  const Belief failed = AfterFailedPause({.held = 5}, false);
  EXPECT_EQ(next(failed, {{.label = "5"}}), Action::kSpotCheck);
  EXPECT_EQ(next(failed, {{.label = "5"}, paused}), Action::kResume);
  EXPECT_EQ(next(failed, {{.paused = true, .label = "default"}}),
            Action::kRest);
  EXPECT_EQ(next(failed, {{.asleep = true, .keeps_weights = true}, paused}),
            Action::kRest);
  // Without a label, only the lost connection hints at a restart.
  EXPECT_EQ(next(AfterFailedPause({.held = 5}, true), {EngineReading()}),
            Action::kPause);

  EXPECT_EQ(next(AfterFailedPause({.last = paused}, false), {paused}),
            Action::kRest);
  const Belief unfit = AfterFailedPause({.unfit = true}, false);
  EXPECT_EQ(next(unfit, {paused}), Action::kRest);
  EXPECT_EQ(next(unfit, {EngineReading()}), Action::kPause);
}

TEST(PolicyTest, ReplicasInTurnNeitherOverlapNorStarve) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Replica> group(2 + random() % 4,
                               {.wants_turn = true, .answers = true});
    // A trainer that is always ahead.
    for (uint64_t version = 1; version <= 40;) {
      const size_t i = random() % group.size();
      Replica& me = group[i];
      std::vector<Replica> others = group;
      others.erase(others.begin() + static_cast<ptrdiff_t>(i));
      if (me.has_turn) {
        ASSERT_LE(version - me.held, group.size());
        me = {.wants_turn = true, .answers = true, .held = version++};
      } else if (MayTakeTurn(me, others, 10)) {
        for (const Replica& other : others) ASSERT_TRUE(other.answers);
        me = {.has_turn = true, .held = me.held};
      }
    }
  }
}

TEST(PolicyTest, ADeadReplicaDelaysTheLastOneByOneDeadline) {
  const Replica me = {.wants_turn = true, .answers = true};
  EXPECT_FALSE(MayTakeTurn(me, std::vector<Replica>{{.seconds_down = 9}}, 10));
  EXPECT_TRUE(MayTakeTurn(me, std::vector<Replica>{{.seconds_down = 11}}, 10));
  EXPECT_TRUE(MayTakeTurn(me, {}, 10));
}

}  // namespace
}  // namespace unstick::testing
