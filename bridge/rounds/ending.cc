// How rounds end, and who is blamed if they fail.
#include <algorithm>
#include <utility>

#include "base/text.h"
#include "bridge/rounds/rounds.h"
#include "proto/convert.h"

namespace unstick {
namespace {

// A subscription goes with the others twice, and then alone.
constexpr int kAttempts = 3;
constexpr int kMostSlowness = 3;
constexpr double kFirstSlowTimeouts = 6;

bool Meets(const MemberIds& a, const MemberIds& b) {
  return std::ranges::any_of(
      a, [&](const std::string& id) { return b.contains(id); });
}

}  // namespace

void Rounds::TakeOutcome(const std::string& id, const v1::Outcome& outcome) {
  const uint64_t number = outcome.round();
  const auto found = rounds_.find(number);
  if (found == rounds_.end() || found->second.watch == nullptr ||
      !found->second.watch->IsPending(id))
    return;
  Round& round = found->second;
  if (outcome.has_failure()) {
    const std::string reason =
        fmt::format("sidecar {}: {}", NameOf(id), outcome.failure().message());
    if (!outcome.cannot_map()) return Fail(number, {id}, reason);
    NoteFailure(reason + "; it uses its link instead");
    members_.at(id).site.host += " " + id;
    return End(number);
  }
  for (size_t i = 0; i < round.receivers.size(); ++i) {
    const SubscriptionId& own = round.receivers[i];
    if (own.member != id) continue;
    Subscription& subscription = runs_.at(round.run).subscriptions.at(own);
    subscription.round = 0;
    const auto failed = std::ranges::find(outcome.undelivered(), own.number,
                                          &v1::Undelivered::subscription);
    if (failed != outcome.undelivered().end()) {
      NoteFailure(fmt::format("sidecar {}: {}", NameOf(id),
                              failed->failure().message()));
      subscription.doubts_base = true;
      GiveUp(round.run, own, round.draft, FromProto(failed->failure()));
      continue;
    }
    subscription.copies[round.draft] = {round.schedule, i, round.digests};
    subscription.failures = 0;
    subscription.doubts_base = false;
    ++subscription.unread;
  }
  ++changes_;
  if (round.schedule->linked.contains(id))
    generations_.Release(round.generation, id, now_);
  round.watch->NoteDone(id, now_);
  if (round.watch->IsOver()) End(number);
}

void Rounds::TakeProgress(const std::string& id, const v1::Progress& progress) {
  const auto found = rounds_.find(progress.round());
  if (found == rounds_.end() || found->second.watch == nullptr) return;
  const auto slow = found->second.watch->TakeProgress(id, progress, now_);
  const int slowness = found->second.standing.slowness;
  if (!slow || slowness >= kMostSlowness) return;
  // A sender that is in a slow hop for the second time is the cause of both.
  const std::string& cause =
      IsRecent(std::exchange(members_.at(id).accused, now_)) ? slow->from
                                                             : slow->to;
  NoteFailure(
      fmt::format("{} is far slower than the others, so sidecar {} now gets "
                  "its versions after them",
                  Describe(*slow), NameOf(cause)));
  SlowDown(cause, slowness);
  End(progress.round());
}

void Rounds::SlowDown(const std::string& id, int beyond) {
  Member& member = members_.at(id);
  if (SlownessOf(member) == 0) {
    const bool again = member.slowed && Seconds(now_ - *member.slowed).count() <
                                            2 * kMemorySeconds;
    member.slow_seconds = std::min(
        again ? 2 * member.slow_seconds : kFirstSlowTimeouts * timeout_,
        kMemorySeconds);
  }
  member.slowness = std::min(beyond + 1, kMostSlowness);
  member.slowed = now_;
}

void Rounds::LetOthersGoAhead(Round& round) {
  if (round.watch == nullptr || !round.watch->IsStraggling(now_)) return;
  for (const SubscriptionId& id : round.receivers) {
    if (round.watch->IsPending(id.member))
      SlowDown(id.member, round.standing.slowness);
  }
  ++round.standing.slowness;
}

void Rounds::TakeBreak(const Generations::Break& broken) {
  const auto is_hit = [&](const Round& round) {
    return broken.had_formed ? round.generation == broken.generation
                             : round.watch == nullptr;
  };
  NoteFailure(broken.reason);
  // It may be cut off from only some of the others, and would stop each new
  // generation that has them all.
  if (!broken.had_formed && broken.culprits.size() == 1)
    SlowDown(*broken.culprits.begin(), 0);
  std::vector<uint64_t> failed;
  for (const auto& [number, round] : rounds_) {
    if (is_hit(round) && Meets(broken.culprits, round.schedule->linked))
      failed.push_back(number);
  }
  for (const uint64_t number : failed)
    Fail(number, broken.culprits, broken.reason);
  EndIf(is_hit);
}

void Rounds::EnforceDeadlines() {
  if (const auto broken = generations_.Tick(now_)) TakeBreak(*broken);
  for (const auto& [number, round] : rounds_) {
    if (round.watch == nullptr) continue;
    const auto hop = round.watch->Stalled(round.watch->Patience(), now_);
    if (!hop) continue;
    // Any other is found at the next call.
    return Fail(number, {hop->from, hop->to},
                fmt::format("waited {} s for {}", timeout_, Describe(*hop)));
  }
}

void Rounds::Fail(uint64_t number, const MemberIds& culprits,
                  const std::string& reason) {
  if (!rounds_.contains(number)) return;  // It has ended with its generation.
  const Round& round = rounds_.at(number);
  NoteFailure(reason);
  for (const std::string& id : culprits) members_.at(id).blamed = now_;
  for (const SubscriptionId& id : round.receivers) {
    Subscription& subscription = runs_.at(round.run).subscriptions.at(id);
    if (subscription.round != number || ++subscription.failures < kAttempts)
      continue;
    const std::string& supplier = round.schedule->parts.at(id.member).supplier;
    SlowDown(id.member, round.standing.slowness);
    GiveUp(round.run, id, round.draft,
           Internal("cannot fetch from sidecar {}: {} attempts failed, the "
                    "last because {}",
                    NameOf(supplier.empty() ? id.member : supplier), kAttempts,
                    last_failure_));
  }
  End(number);
}

void Rounds::GiveUp(const std::string& run, const SubscriptionId& id,
                    uint64_t draft, const absl::Status& reason) {
  Subscription& subscription = runs_.at(run).subscriptions.at(id);
  subscription.given_up = draft;
  subscription.failures = 0;
  ++changes_;
  if (!holdings_of_(run)->FailClaims(id, draft, reason) &&
      subscription.window_of == 0)
    return;
  v1::ConnectMemberResponse order;
  order.mutable_undelivered()->set_subscription(id.number);
  order.mutable_undelivered()->set_draft(draft);
  *order.mutable_undelivered()->mutable_failure() = ToProto(reason);
  post_(id.member, std::move(order));
}

void Rounds::End(uint64_t number) {
  const Round round = std::move(rounds_.extract(number).mapped());
  for (const SubscriptionId& id : round.receivers) {
    Subscription& subscription = runs_.at(round.run).subscriptions.at(id);
    if (subscription.round == number) subscription.round = 0;
  }
  holdings_of_(round.run)->EndLeases(round.lease);
  ++changes_;
  if (round.watch == nullptr || round.watch->IsOver()) return;
  bool is_carrying = false;
  for (const auto& [id, part] : round.schedule->parts) {
    if (!round.watch->IsPending(id)) continue;
    is_carrying |= round.schedule->linked.contains(id);
    v1::ConnectMemberResponse order;
    order.set_abort(number);
    post_(id, std::move(order));
  }
  // Transfers cannot be taken back, so their links go with them.
  if (!is_carrying) return;
  generations_.Close(round.generation);
  EndIf(
      [&](const Round& other) { return other.generation == round.generation; });
}

void Rounds::EndIf(const std::function<bool(const Round&)>& doomed) {
  std::vector<uint64_t> numbers;
  for (const auto& [number, round] : rounds_) {
    if (doomed(round)) numbers.push_back(number);
  }
  for (const uint64_t number : numbers) {
    if (rounds_.contains(number)) End(number);
  }
}

void Rounds::NoteFailure(const std::string& reason) {
  const std::string before = std::exchange(last_failure_, Printable(reason));
  if (before != last_failure_) log_(last_failure_);
}

std::string Rounds::Describe(const RoundWatch::Hop& hop) const {
  return fmt::format("a transfer from sidecar {} to {}", NameOf(hop.from),
                     NameOf(hop.to));
}

}  // namespace unstick
