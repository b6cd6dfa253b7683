// Brings versions to the sidecars' subscriptions, in rounds: one order to each
// sidecar, and one answer. It has no locks, clocks or I/O, and the
// coordinator's lock guards it.
//
// A subscription is due the versions that its subscribers have leased, and
// otherwise the current one. Those that are due the same go in one round, and
// then wait for each other, so that they stay one broadcast. One that is slow,
// new or failing gets rounds of its own, after the others and fed by them.
#ifndef UNSTICK_BRIDGE_ROUNDS_ROUNDS_H_
#define UNSTICK_BRIDGE_ROUNDS_ROUNDS_H_

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "bridge/rounds/round_watch.h"

namespace unstick {

class Rounds {
 public:
  // Null for a run that does not exist.
  using HoldingsOf = std::function<Holdings*(const std::string& run)>;
  using Log = std::function<void(const std::string& warning)>;

  struct Uncompiled {
    ScheduleRequest request;
    EarlierSchedules earlier;
  };

  Rounds(double timeout, PostOrder post, HoldingsOf holdings_of, Log log);

  // Each of these three is at the time last set.
  void SetTime(Clock::time_point now) { now_ = now; }
  void Take(MemberNews news);
  // Enforces the deadlines, and starts what is due. If that needs a new
  // schedule, the next of the three calls must be Install.
  std::optional<Uncompiled> Advance();
  void Install(absl::StatusOr<std::unique_ptr<CompiledSchedule>> compiled);

  // Whether there is any subscription.
  bool IsIdle() const { return runs_.empty(); }
  // Grows when the answers below may have changed.
  uint64_t changes() const { return changes_; }
  // Whether the copies alone can serve these subscriptions that draft.
  bool HaveWhole(const std::string& run, std::span<const SubscriptionId> ids,
                 uint64_t draft) const;
  // The quoted names of the sidecars at which it is yet to arrive.
  std::vector<std::string> Awaiting(const std::string& run,
                                    std::span<const SubscriptionId> ids,
                                    const HeldVersion& version) const;
  // The newest version from `at_least` on that these have or are getting, or
  // else 0 for the current one. Nothing, if the round that is under way had
  // better end first: a lease now would split them from the others.
  std::optional<uint64_t> InStep(const std::string& run,
                                 std::span<const SubscriptionId> ids,
                                 uint64_t at_least) const;

  LinkState Describe() const;

 private:
  // How long a failure or slowness is held against a member, at most.
  static constexpr double kMemorySeconds = 600;

  struct Member {
    ScheduleRequest::Member site;
    uint64_t last_subscription = 0;
    int slowness = 0;
    double slow_seconds =
        0;  // For how long. It doubles while it is found slow again.
    // When it was last found slow, suspected of a failure, and at the sending
    // end of a slow hop.
    std::optional<Clock::time_point> slowed = {};
    std::optional<Clock::time_point> blamed = {};
    std::optional<Clock::time_point> accused = {};
  };
  // Those of one standing share rounds, which come after those of a better one.
  struct Standing {
    std::string alone;  // The member's id, while it is failing.
    int slowness = 0;
    bool newcomer = false;

    auto operator<=>(const Standing&) const = default;
  };
  struct HeldCopy {
    std::shared_ptr<const CompiledSchedule> schedule;
    size_t receiver = 0;
    std::shared_ptr<const std::string> digests;
  };
  struct Subscription {
    uint64_t definition = 0;
    std::shared_ptr<const std::string> slices;
    uint32_t room = 0;
    uint64_t window_of = 0;
    std::map<uint64_t, HeldCopy> copies;  // By draft.
    uint64_t round = 0;                   // That brings it one.
    bool leaving = false;
    bool doubts_base =
        false;  // Its last copy was damaged, perhaps in its base.
    int failures = 0;
    uint64_t given_up = 0;  // A draft, which only a new lease brings after all.
    int unread = 0;         // Copies since the last lease.
    Clock::time_point last_leased;
    std::optional<Clock::time_point> held_back;
  };
  struct Run {
    std::map<SubscriptionId, Subscription> subscriptions;
    std::list<std::shared_ptr<CompiledSchedule>> lasting;  // The latest first.
  };
  struct Round {
    std::string run;
    uint64_t draft = 0;
    uint64_t lease = 0;
    std::shared_ptr<const std::string> digests;
    Standing standing;
    bool window = false;
    bool leading = false;  // No subscription had its draft before.
    Clock::time_point planned;
    std::vector<SubscriptionId> receivers = {};
    std::shared_ptr<CompiledSchedule> schedule = {};
    uint64_t generation = 0;
    std::unique_ptr<RoundWatch> watch = {};  // Once it is ordered.
  };
  // The drafts that each subscription has leased.
  using Claims = std::map<SubscriptionId, std::set<uint64_t>>;

  // In rounds.cc: who is there, and what they have.
  void Join(const std::string& id, const v1::Hello& hello);
  void Lose(const std::string& id, const absl::Status& reason);
  void Subscribe(const std::string& member, v1::Subscription message);
  void Unsubscribe(const std::string& member, const v1::SubscriptionName& name);
  void ForgetLeavers();
  const Subscription* Find(const std::string& run,
                           const SubscriptionId& id) const;
  Standing StandingOf(const SubscriptionId& id,
                      const Subscription& subscription) const;
  bool IsRecent(const std::optional<Clock::time_point>& time) const;
  int SlownessOf(const Member& member) const;
  std::string NameOf(const std::string& id) const;

  // In starting.cc: which rounds begin, and with what.
  Claims ClaimsOf(const std::string& run) const;
  std::set<uint64_t> MustKeep(const std::string& run, const SubscriptionId& id,
                              const Claims& claims) const;
  uint64_t DraftDue(const std::string& run, const SubscriptionId& id,
                    Subscription& subscription, const Claims& claims);
  // The number of the round that it should wait for, or 0.
  uint64_t RoundAhead(const std::string& run, const Standing& standing,
                      uint64_t draft) const;
  bool HasWaitedEnough(const Subscription& subscription) const;
  std::optional<Uncompiled> StartDue(const std::string& run);
  std::optional<Uncompiled> Plan(Round planned);
  Uncompiled RequestFor(const Round& round, const HeldVersion& version) const;
  void TryToOrder(uint64_t number);
  void AddBase(const Round& round, v1::Order& order) const;

  // In ending.cc: how rounds end, and who is blamed.
  void TakeOutcome(const std::string& id, const v1::Outcome& outcome);
  void TakeProgress(const std::string& id, const v1::Progress& progress);
  void TakeBreak(const Generations::Break& broken);
  void EnforceDeadlines();
  void SlowDown(const std::string& id, int beyond);
  void LetOthersGoAhead(Round& round);
  void Fail(uint64_t number, const MemberIds& culprits,
            const std::string& reason);
  void GiveUp(const std::string& run, const SubscriptionId& id, uint64_t draft,
              const absl::Status& reason);
  // Whoever has not got its copy is due it again.
  void End(uint64_t number);
  void EndIf(const std::function<bool(const Round&)>& doomed);
  void NoteFailure(const std::string& reason);
  std::string Describe(const RoundWatch::Hop& hop) const;

  const double timeout_;
  const PostOrder post_;
  const HoldingsOf holdings_of_;
  const Log log_;
  Clock::time_point now_;
  Generations generations_;
  std::map<std::string, Member> members_;
  std::map<std::string, Run> runs_;  // Those with subscriptions.
  std::map<uint64_t, Round> rounds_;
  uint64_t last_round_ = 0;
  uint64_t last_schedule_ = 0;
  uint64_t changes_ = 0;
  std::string last_failure_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ROUNDS_ROUNDS_H_
