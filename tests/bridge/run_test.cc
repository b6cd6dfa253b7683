// A run and its launches, driven as the coordinator would, with a real ledger.
#include "bridge/coordinator/run.h"

#include <spdlog/spdlog.h>

#include <filesystem>
#include <memory>
#include <set>
#include <vector>

#include "base/text.h"
#include "bridge/stats/statistics.h"
#include "tests/support/random.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

constexpr uint32_t kRanks = 2;

Arrival ArrivalOf(uint32_t rank, uint64_t step) {
  const Shard shard = {"w", Dtype::kFloat32, {8}, FlatRange{4 * rank, 4}};
  return {step, std::make_shared<const Layout>(Layout{{shard}, {}})};
}

TEST(LaunchTest, StepsThatDifferAreAMistakeAtFirstAndLaterALag) {
  Launch launch(1, "", kRanks, /*resumed=*/false);
  const auto arrive = [&](uint32_t rank, uint64_t step) {
    RankConnection& connection = *launch.connections().at(rank);
    connection.state.Apply(RankRules::kArrive);
    connection.arrival = ArrivalOf(rank, step);
  };
  for (uint32_t rank = 0; rank < kRanks; ++rank) {
    EXPECT_THAT(launch.DescribeAwaited(),
                ::testing::HasSubstr("rank 1 (never joined)"));
    const auto connection = std::make_shared<RankConnection>();
    connection->rank = rank;
    launch.Add(connection);
    arrive(rank, 5 + rank);
  }
  launch.TurnAwayLatecomers();
  ASSERT_TRUE(launch.AllAre(RankRules::kArrived));
  EXPECT_TRUE(FailsWith(launch.PlanStep(nullptr), "disagree on the step"));

  launch.GiveUpOnArrivals(TimedOut("too long"));
  arrive(0, 5);
  arrive(1, 6);
  launch.TurnAwayLatecomers();
  EXPECT_TRUE(FailsWith(launch.connections().at(0)->draft, "too late"));
  EXPECT_EQ(launch.DescribeAwaited(), "rank 0");
  arrive(0, 6);
  ASSERT_OK(launch.PlanStep(nullptr));
}

class RunTest : public ::testing::Test {
 protected:
  void SetUp() override {
    spdlog::set_level(spdlog::level::off);
    ledger_ = std::make_unique<Ledger>(
        Ledger::Open(directory_, /*history=*/0).value());
    statistics_ = Statistics::Open(directory_, ledger_->id(), {0, {}}).value();
    Start();
  }
  void TearDown() override {
    run_.reset();
    statistics_.reset();
    ledger_.reset();
    std::filesystem::remove_all(directory_);
    spdlog::set_level(spdlog::level::info);
  }

  RunRecord Stored() {
    RunRecord record = ledger_->ReadRuns().value()["r"];
    record.name = "r";
    return record;
  }

  // From what the ledger has, as after a crash.
  void Start() {
    run_ = std::make_unique<RunState>(
        Stored(), *ledger_, cluster_, *statistics_,
        [this](const RunState::Work& work) {
          EXPECT_TRUE(run_->is_writing());
          return disk_full_ ? Exhausted("the disk is full") : work();
        });
  }

  absl::StatusOr<Place> Join(uint32_t rank, const std::string& launch,
                             uint64_t epoch = 0) {
    return run_->Join({"r", rank, kRanks, launch, epoch});
  }
  std::vector<Place> JoinAll(const std::string& launch, uint64_t epoch = 0) {
    return {Join(0, launch, epoch).value(), Join(1, launch, epoch).value()};
  }
  void Arrive(const Place& place, uint64_t step) {
    run_->Arrive(place, ArrivalOf(place.connection->rank, step));
  }
  void Finish(const Place& place, bool finite = true) {
    Tally tally;
    tally.digest.Add(place.connection->arrival.step);
    if (!finite) tally.NoteNonFinite(0);
    run_->TakeReport(place, {{tally}});
  }
  absl::StatusOr<v1::Version> Publish(const std::vector<Place>& ranks,
                                      uint64_t step, bool finite = true) {
    for (const Place& place : ranks) Arrive(place, step);
    RETURN_IF_ERROR(ranks[0].connection->draft.status());
    for (const Place& place : ranks) Finish(place, finite);
    return ranks[0].connection->verdict;
  }

  const std::filesystem::path directory_ =
      ::testing::TempDir() + "unstick-run-" + RandomId();
  std::unique_ptr<Ledger> ledger_;
  std::unique_ptr<Statistics> statistics_;
  Cluster cluster_{"ledger", 10, {}};
  bool disk_full_ = false;
  std::unique_ptr<RunState> run_;
};

TEST_F(RunTest, AVersionIsCommittedOnceAllHaveArrivedAndReported) {
  const std::vector<Place> ranks = JoinAll("a");
  Arrive(ranks[0], 7);
  EXPECT_EQ(ranks[0].connection->state.get(), RankRules::kArrived);
  Arrive(ranks[1], 7);
  ASSERT_TRUE(ranks[0].launch->AllAre(RankRules::kSending));
  Finish(ranks[1]);
  EXPECT_EQ(Stored().current.number(), 0);
  Finish(ranks[0]);
  EXPECT_EQ(Stored().current.step(), 7);
  for (const Place& place : ranks)
    EXPECT_EQ(place.connection->verdict.value().number(), 1);
  EXPECT_EQ(Publish(ranks, 7).value().number(), 1);
  EXPECT_EQ(Publish(ranks, 8).value().number(), 2);
}

TEST_F(RunTest, ARankThatLeavesMidwayRefusesTheStepForAll) {
  const std::vector<Place> ranks = JoinAll("a");
  for (const Place& place : ranks) Arrive(place, 1);
  run_->Leave(ranks[1]);
  Finish(ranks[0]);
  EXPECT_TRUE(FailsWith(ranks[0].connection->verdict, "midway"));
  Arrive(ranks[0], 1);
  run_->TimeOut(ranks[0], 5);
  EXPECT_TRUE(FailsWith(ranks[0].connection->draft,
                        "waited 5 s for rank 1 (disconnected)"));
  EXPECT_EQ(Publish({ranks[0], Join(1, "a", 1).value()}, 1).value().epoch(), 1);
}

TEST_F(RunTest, ANewerLaunchShutsOutTheOlderOnlyByCommitting) {
  const std::vector<Place> older = JoinAll("a");
  for (const Place& place : older) Arrive(place, 1);
  const std::vector<Place> newer = JoinAll("b");
  EXPECT_TRUE(FailsWith(Publish(newer, 1, /*finite=*/false), "a NaN"));
  EXPECT_TRUE(FailsWith(older[0].connection->verdict, "a newer launch"));
  EXPECT_EQ(Publish(older, 1).value().epoch(), 1);
  EXPECT_EQ(Publish(newer, 2).value().epoch(), 2);
  EXPECT_TRUE(FailsWith(Publish(older, 3), "shut out"));
  Start();
  EXPECT_TRUE(FailsWith(Join(0, "a", 1), "shut out"));
  EXPECT_EQ(Publish(JoinAll("b", 2), 3).value().number(), 3);
}

TEST_F(RunTest, AWriteThatFailsRefusesTheStepAndUsesUpNoNumber) {
  const std::vector<Place> ranks = JoinAll("a");
  disk_full_ = true;
  EXPECT_TRUE(FailsWith(Publish(ranks, 1), "the disk is full"));
  EXPECT_FALSE(run_->is_writing());
  disk_full_ = false;
  EXPECT_EQ(Publish(ranks, 2).value().number(), 1);
}

// A transition that is not listed would end the process.
TEST_F(RunTest, NoOrderOfCallsBreaksItsRules) {
  Random random(19);
  std::vector<Place> places;
  const auto join = [&](uint32_t rank, const std::string& name,
                        uint64_t epoch) {
    if (auto place = Join(rank, name, epoch); place.ok())
      places.push_back(*std::move(place));
  };
  const auto act = [&] {
    if (places.empty() || random.OneIn(60)) {
      const std::string name = random.OneIn(2) ? "a" : "b";
      for (uint32_t rank = 0; rank < kRanks; ++rank) {
        if (!random.OneIn(8)) join(rank, name, 0);
      }
      return;
    }
    const auto chosen = places.begin() + static_cast<ptrdiff_t>(random.Between(
                                             0, places.size() - 1));
    const Place& place = *chosen;
    const RankRules::State state = place.connection->state.get();
    const bool is_over = state == RankRules::kGone ||
                         place.launch->epoch() < run_->record().epoch;
    if (random.OneIn(is_over || places.size() > 6 ? 3 : 40)) {
      run_->Leave(place);
      places.erase(chosen);
    } else if (random.OneIn(40)) {
      join(place.connection->rank, place.launch->name(), place.launch->epoch());
    } else if (state == RankRules::kArrived || state == RankRules::kReported) {
      if (random.OneIn(10)) run_->TimeOut(place, 1);
    } else if (state == RankRules::kSending || random.OneIn(10)) {
      Finish(place, /*finite=*/!random.OneIn(20));
    } else {
      Arrive(place, run_->record().current.step() + (random.OneIn(20) ? 0 : 1));
    }
  };

  std::set<uint64_t> committing_epochs;
  for (int turn = 0; turn < 5000; ++turn) {
    SCOPED_TRACE(turn);
    const RunRecord before = run_->record();
    disk_full_ = random.OneIn(20);
    if (random.OneIn(300)) {
      Start();
      for (const Place& old : std::exchange(places, {}))
        join(old.connection->rank, old.launch->name(), old.launch->epoch());
    } else {
      act();
    }

    const RunRecord& now = run_->record();
    const RunRecord stored = Stored();
    ASSERT_EQ(stored.current.number(), now.current.number());
    ASSERT_EQ(stored.epoch, now.epoch);
    ASSERT_GE(now.epoch, before.epoch);
    ASSERT_LE(now.current.number() - before.current.number(),
              disk_full_ ? 0 : 1);
    ASSERT_EQ(run_->ranks(), places.size());
    committing_epochs.insert(now.epoch);

    size_t in_draft = 0;
    for (const auto& [launch, connection] : places) {
      const bool is_in = connection->state == RankRules::kSending ||
                         connection->state == RankRules::kReported;
      if (connection->state == RankRules::kGone) continue;
      ASSERT_EQ(is_in, launch->draft() != nullptr);
      // Nobody waits for what has happened already.
      ASSERT_FALSE(launch->AllAre(RankRules::kReported));
      if (launch->AllAre(RankRules::kArrived)) {
        ASSERT_NE(run_->holdings().retain().open(), 0);
      }
      if (!is_in) continue;
      ASSERT_GE(launch->epoch(), now.epoch);
      ASSERT_EQ(launch->draft()->id, run_->holdings().retain().open());
      ++in_draft;
    }
    ASSERT_EQ(in_draft, run_->holdings().retain().open() != 0 ? kRanks : 0);
  }
  // The walk got somewhere.
  EXPECT_GT(run_->record().current.number(), 50);
  EXPECT_GT(committing_epochs.size(), 10);
}

}  // namespace
}  // namespace unstick::testing
