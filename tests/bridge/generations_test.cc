#include "bridge/rounds/generations.h"

#include <deque>

#include "bridge/transport/rules.h"
#include "tests/support/random.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

// Sidecars that obey their orders one by one.
class GenerationsTest : public ::testing::Test {
 protected:
  static constexpr double kTimeout = 10;

  struct Sidecar {
    std::deque<v1::ConnectMemberResponse> orders;
    std::map<uint64_t, uint32_t> ranks;  // Of its links, by generation.
    bool unreachable = false;
    bool wedged = false;  // Its new links never start.
  };

  void Add(const MemberIds& ids) {
    for (const std::string& id : ids) {
      sidecars_[id] = {};
      generations_.Add(id, id, "");
    }
  }

  bool Step(const std::string& id) {
    Sidecar& sidecar = sidecars_.at(id);
    if (sidecar.orders.empty()) return false;
    const v1::ConnectMemberResponse order = sidecar.orders.front();
    sidecar.orders.pop_front();
    v1::LinkReport report;
    if (order.has_form()) {
      report.set_generation(order.form().generation());
      sidecar.ranks[report.generation()] = order.form().rank();
      if (sidecar.wedged) return true;
      for (uint32_t rank = 0; rank < order.form().size(); ++rank) {
        report.mutable_started()->add_endpoints(std::to_string(rank) + " " +
                                                id);
      }
    } else if (order.has_connect()) {
      report.set_generation(order.connect().generation());
      report.set_ready(true);
      for (const std::string& endpoint : order.connect().endpoints()) {
        EXPECT_EQ(std::stoul(endpoint), sidecar.ranks.at(report.generation()));
        const auto peer =
            sidecars_.find(endpoint.substr(endpoint.find(' ') + 1));
        if (peer != sidecars_.end() && peer->second.unreachable) {
          report.set_broken("no route");
        }
      }
    } else {
      sidecar.ranks.erase(order.close());
    }
    Note(generations_.TakeReport(id, report, now_));
    return true;
  }

  void Note(const std::optional<Generations::Break>& broken) {
    if (broken) breaks_.push_back(*broken);
  }

  void Wait(double seconds) {
    now_ += std::chrono::milliseconds(static_cast<int>(seconds * 1000));
    Note(generations_.Tick(now_));
    for (bool moved = true; std::exchange(moved, false);) {
      for (const auto& [id, sidecar] : sidecars_) moved |= Step(id);
    }
  }

  // For a round that has waited that long. One generation may form for it.
  uint64_t Take(const MemberIds& ids, int waited = 0) {
    const Clock::time_point since = now_ - std::chrono::seconds(waited);
    const uint64_t at_once = generations_.Take(ids, since, now_);
    if (at_once != 0) return at_once;
    Wait(0);
    return generations_.newest() == 0 || !breaks_.empty()
               ? 0
               : generations_.Take(ids, now_, now_);
  }

  void Release(uint64_t generation, const MemberIds& ids) {
    for (const auto& id : ids) generations_.Release(generation, id, now_);
  }

  std::map<std::string, Sidecar> sidecars_;
  std::vector<Generations::Break> breaks_;
  Clock::time_point now_ = Clock::time_point(std::chrono::hours(1));
  Generations generations_{
      kTimeout, [this](const std::string& id, v1::ConnectMemberResponse order) {
        if (sidecars_.contains(id)) {
          sidecars_[id].orders.push_back(std::move(order));
        }
      }};
};

TEST_F(GenerationsTest, AmidJoinsAndLossesALinkCarriesOneRoundAndOneIsLeft) {
  Random random(3);
  std::deque<std::pair<uint64_t, MemberIds>> rounds;
  const auto any = [&] {
    return std::next(sidecars_.begin(),
                     static_cast<int>(random.Between(0, sidecars_.size() - 1)))
        ->first;
  };
  int begun = 0;
  for (int turn = 0; turn < 30000; ++turn) {
    if (sidecars_.size() < 3 || (sidecars_.size() < 9 && random.OneIn(300))) {
      Add({std::to_string(turn)});
    } else if (random.OneIn(600)) {
      const std::string id = any();
      sidecars_.erase(id);
      for (const uint64_t closed : generations_.Remove(id)) {
        std::erase_if(rounds, [&](auto& one) { return one.first == closed; });
      }
    } else if (random.OneIn(20) && !rounds.empty()) {
      Release(rounds[0].first, rounds[0].second);
      rounds.pop_front();
    } else if (random.OneIn(9)) {
      Note(generations_.Tick(now_));
      const MemberIds needed = {any(), any(), any()};
      const uint64_t number = generations_.Take(
          needed, now_ - std::chrono::seconds(random.Between(0, 1)), now_);
      if (number == 0) continue;
      for (const std::string& id : needed) {
        ASSERT_EQ(sidecars_[id].ranks.at(number),
                  generations_.RankOf(number, id));
        for (const auto& [other, ids] : rounds) {
          ASSERT_FALSE(other == number && ids.contains(id));
        }
      }
      rounds.emplace_back(number, needed);
      ++begun;
    } else {
      const std::string id = any();
      Step(id);
      for (const auto& [number, ids] : rounds) {
        ASSERT_TRUE(!ids.contains(id) || sidecars_[id].ranks.contains(number));
      }
    }
  }
  EXPECT_GT(begun, 500);
  for (const auto& [number, ids] : rounds) Release(number, ids);
  Wait(0);
  Wait(10 * kTimeout);
  EXPECT_TRUE(breaks_.empty());
  for (const auto& [id, one] : sidecars_) EXPECT_LE(one.ranks.size(), 1);
}

TEST_F(GenerationsTest, OnlyALongWaitForBusyLinksGetsSpareOnes) {
  Add({"a", "b", "c", "d"});
  ASSERT_EQ(Take({"a", "b"}), 1);
  EXPECT_EQ(Take({"a", "c"}), 0);
  EXPECT_EQ(Take({"a", "c"}, /*waited=*/1), 2);
  EXPECT_EQ(sidecars_["d"].ranks.size(), 1);
  EXPECT_EQ(Take({"c", "d"}), 1);
  EXPECT_EQ(Take({"a", "b"}, /*waited=*/1), 3);
  EXPECT_EQ(Take({"a", "d"}, /*waited=*/1), 0);  // It has three links.
  Release(2, {"a", "c"});
  EXPECT_EQ(Take({"a", "d"}, /*waited=*/1), 4);
  EXPECT_FALSE(sidecars_["a"].ranks.contains(2));
}

TEST_F(GenerationsTest, ANewcomersGenerationReplacesTheOldOnceThatIsIdle) {
  Add({"a", "b"});
  ASSERT_EQ(Take({"a", "b"}), 1);
  Add({"late"});
  EXPECT_TRUE(generations_.IsNewcomer("late"));
  ASSERT_EQ(Take({"a", "late"}), 2);
  EXPECT_FALSE(generations_.IsNewcomer("late"));
  Wait(100 * kTimeout);
  EXPECT_EQ(sidecars_["b"].ranks.size(), 2);
  Release(1, {"a", "b"});
  Wait(0);
  EXPECT_THAT(sidecars_["b"].ranks, ::testing::ElementsAre(::testing::Key(2)));
}

TEST_F(GenerationsTest, ABystanderHasThreeLinksAtMost) {
  Add({"bystander", "0"});
  for (int i = 0; i < 5; ++i) {
    Add({std::to_string(i + 1)});
    Take({std::to_string(i), std::to_string(i + 1)});
    EXPECT_LE(sidecars_["bystander"].ranks.size(), 3);
  }
}

TEST_F(GenerationsTest, OneThatReportedANewcomerIsNotDoubtedForGood) {
  Add({"a", "b"});
  Release(Take({"a", "b"}), {"a", "b"});
  Add({"walled"});
  sidecars_["walled"].unreachable = true;
  ASSERT_EQ(Take({"a", "walled"}), 0);
  generations_.Remove("walled");
  Release(Take({"a", "b"}), {"a", "b"});
  Wait(100 * kTimeout);
  EXPECT_FALSE(generations_.IsDoubtful("a"));
}

TEST_F(GenerationsTest, ABystanderWhoseLinkNeverStartsIsNamedAndLeftOut) {
  Add({"a", "b", "bystander"});
  ASSERT_EQ(Take({"a", "b"}), 1);
  sidecars_["bystander"].wedged = true;
  Add({"late"});
  EXPECT_EQ(Take({"a", "late"}), 0);
  EXPECT_EQ(generations_.Awaited(1, now_), "");
  Wait(kFormingTimeouts * kTimeout - 1);
  EXPECT_EQ(generations_.Awaited(1, now_), "the links of 'bystander' to form");
  EXPECT_TRUE(breaks_.empty());
  Wait(1);
  ASSERT_EQ(breaks_.size(), 1);
  EXPECT_EQ(breaks_[0].culprits, MemberIds{"bystander"});
  EXPECT_EQ(breaks_[0].reason,
            "waited 40 s for the links of 'bystander' to form");
  EXPECT_TRUE(generations_.IsDoubtful("bystander"));
  EXPECT_FALSE(generations_.IsDoubtful("b"));
  breaks_.clear();
  EXPECT_EQ(Take({"a", "late"}), 3);
  EXPECT_FALSE(generations_.IsDoubtful("late"));
}

TEST_F(GenerationsTest, ANewcomerThatCannotBeReachedKeepsNobodyElseOut) {
  Add({"a", "b"});
  Release(Take({"a", "b"}), {"a", "b"});
  Add({"walled"});
  sidecars_["walled"].unreachable = true;
  EXPECT_EQ(Take({"a", "walled"}), 0);
  ASSERT_EQ(breaks_.size(), 1);
  EXPECT_FALSE(breaks_[0].had_formed);
  EXPECT_THAT(breaks_[0].reason, ::testing::HasSubstr("no route"));
  EXPECT_TRUE(generations_.IsDoubtful("walled"));
  breaks_.clear();
  EXPECT_EQ(Take({"a", "b"}), 1);
  Add({"late"});
  EXPECT_EQ(Take({"a", "late"}), 3);
  EXPECT_TRUE(sidecars_["walled"].ranks.empty());
}

TEST_F(GenerationsTest, ALinkThatBreaksLaterClosesAllAndLeavesNoDoubt) {
  Add({"a", "b"});
  ASSERT_EQ(Take({"a", "b"}), 1);
  v1::LinkReport report;
  report.set_generation(1);
  report.set_broken("it died");
  const Generations::Break broken =
      generations_.TakeReport("b", report, now_).value_or(Generations::Break());
  EXPECT_TRUE(broken.had_formed);
  EXPECT_EQ(broken.reason, "the link of sidecar 'b' failed: it died");
  EXPECT_FALSE(generations_.TakeReport("a", report, now_));
  EXPECT_FALSE(generations_.IsDoubtful("b"));
  EXPECT_EQ(Take({"a", "b"}), 2);
  EXPECT_EQ(sidecars_["a"].ranks.size(), 1);
}

TEST(Greetings, AllNeighboursThatDoNotMapAndOneOnAnotherMachine) {
  using Site = Generations::Site;
  const std::vector<Site> sites = {{true, "a", "a"},
                                   {true, "a", "a"},
                                   {true, "b", "b0"},
                                   {true, "b", "b1"},
                                   {true, "c", "c"}};
  EXPECT_EQ(Greetings(sites),
            (std::vector<std::set<uint32_t>>{
                {2, 4}, {2}, {0, 1, 3, 4}, {2, 4}, {0, 2, 3}}));
  const std::vector<Site> cpus = {{false, "a", "a"}, {false, "b", "b"}};
  EXPECT_EQ(Greetings(cpus), std::vector<std::set<uint32_t>>(2));
}

}  // namespace
}  // namespace unstick::testing
