#include "bridge/rounds/rounds.h"

#include <algorithm>
#include <utility>

#include "base/address.h"
#include "base/text.h"

namespace unstick {

Rounds::Rounds(double timeout, PostOrder post, HoldingsOf holdings_of, Log log)
    : timeout_(timeout),
      post_(std::move(post)),
      holdings_of_(std::move(holdings_of)),
      log_(std::move(log)),
      generations_(timeout, post_) {}

void Rounds::Take(MemberNews news) {
  const std::string& id = news.member;
  v1::ConnectMemberRequest& request = news.request;
  if (request.has_hello()) return Join(id, request.hello());
  if (!members_.contains(id)) return;
  for (const v1::Progress& progress : request.progress())
    TakeProgress(id, progress);
  if (!news.lost.ok()) {
    Lose(id, news.lost);
  } else if (request.has_subscribe()) {
    Subscribe(id, std::move(*request.mutable_subscribe()));
  } else if (request.has_unsubscribe()) {
    Unsubscribe(id, request.unsubscribe());
  } else if (request.has_outcome()) {
    TakeOutcome(id, request.outcome());
  } else if (const auto broken =
                 generations_.TakeReport(id, request.link(), now_)) {
    TakeBreak(*broken);
  }
}

std::optional<Rounds::Uncompiled> Rounds::Advance() {
  EnforceDeadlines();
  ForgetLeavers();
  std::optional<Uncompiled> uncompiled;
  for (const auto& entry : runs_) {
    const std::string& run = entry.first;
    Holdings* holdings = holdings_of_(run);
    if (holdings == nullptr) continue;
    holdings->RelieveHolders(
        [&](std::span<const SubscriptionId> ids, uint64_t draft) {
          return HaveWhole(run, ids, draft);
        });
    if (!uncompiled) uncompiled = StartDue(run);
  }
  // No order may drop a copy that the schedule being compiled will send.
  if (uncompiled) return uncompiled;
  for (auto next = rounds_.begin(); next != rounds_.end();) {
    const auto& [number, round] = *next++;
    if (round.watch == nullptr) TryToOrder(number);
  }
  return std::nullopt;
}

void Rounds::Join(const std::string& id, const v1::Hello& hello) {
  const v1::Sidecar& sidecar = hello.member().sidecar();
  members_[id] = {
      {sidecar.name(), hello.host().empty() ? sidecar.name() : hello.host(),
       sidecar.buffer_socket(), hello.loan_key(), hello.bucket_size()}};
  generations_.Add(
      id, sidecar.name(),
      Address{"", hello.ip()}.IsLoopback() ? "" : hello.ip(),
      {!sidecar.gpu().empty(), hello.member().host(), members_[id].site.host});
}

void Rounds::Lose(const std::string& id, const absl::Status& reason) {
  const std::vector<uint64_t> closed = generations_.Remove(id);
  if (!closed.empty()) last_failure_ = MessageOf(reason);
  EndIf([&](const Round& round) {
    return round.schedule->involved.contains(id) ||
           std::ranges::count(closed, round.generation) > 0;
  });
  for (auto& [name, run] : runs_) {
    for (auto next = run.subscriptions.begin();
         next != run.subscriptions.end();) {
      const SubscriptionId own = next++->first;
      if (own.member != id) continue;
      if (Holdings* holdings = holdings_of_(name))
        holdings->FailClaims(own, 0, reason);
      run.subscriptions.erase(own);
    }
    run.lasting.remove_if([&](const auto& schedule) {
      return schedule->request.members.contains(id);
    });
  }
  members_.erase(id);
  ++changes_;
}

void Rounds::Subscribe(const std::string& member, v1::Subscription message) {
  const std::string& name = message.name().run();
  Run& run = runs_[name];
  const auto [entry, is_new] =
      run.subscriptions.try_emplace({member, message.name().number()});
  Subscription& subscription = entry->second;
  subscription.room = message.room();
  if (!is_new) return;
  members_.at(member).last_subscription = message.name().number();
  subscription.definition = message.definition();
  subscription.window_of = message.window_of();
  subscription.last_leased = now_;
  for (const auto& [id, other] : run.subscriptions) {
    if (other.slices == nullptr || *other.slices != message.slices()) continue;
    subscription.slices = other.slices;
    break;
  }
  if (subscription.slices == nullptr) {
    subscription.slices = std::make_shared<const std::string>(
        std::move(*message.mutable_slices()));
  }
  ++changes_;
  // It can still go with those that wait for their links.
  if (subscription.window_of != 0) return;
  EndIf([&](const Round& round) {
    return round.run == name && !round.window && round.watch == nullptr;
  });
}

void Rounds::Unsubscribe(const std::string& member,
                         const v1::SubscriptionName& name) {
  const SubscriptionId id = {member, name.number()};
  if (Find(name.run(), id) == nullptr) return;
  Subscription& subscription = runs_.at(name.run()).subscriptions.at(id);
  subscription.leaving = true;
  if (subscription.round != 0 &&
      rounds_.at(subscription.round).watch == nullptr)
    End(subscription.round);
  ++changes_;
}

// One that has left goes on relaying and lending until its rounds are over.
void Rounds::ForgetLeavers() {
  for (auto& entry : runs_) {
    const std::string& name = entry.first;
    Run& run = entry.second;
    std::erase_if(run.subscriptions, [&](const auto& one) {
      const SubscriptionId& id = one.first;
      const auto receives = [&](const auto& round) {
        return std::ranges::count(round.second.receivers, id) > 0;
      };
      if (!one.second.leaving || std::ranges::any_of(rounds_, receives) ||
          !MustKeep(name, id, {}).empty())
        return false;
      v1::ConnectMemberResponse order;
      order.set_forget(id.number);
      post_(id.member, std::move(order));
      run.lasting.remove_if([&](const auto& schedule) {
        return std::ranges::count(schedule->request.receivers, id,
                                  &ScheduleRequest::To::id) > 0;
      });
      return true;
    });
  }
  std::erase_if(runs_, [](const auto& entry) {
    return entry.second.subscriptions.empty();
  });
}

const Rounds::Subscription* Rounds::Find(const std::string& run,
                                         const SubscriptionId& id) const {
  const auto of_run = runs_.find(run);
  if (of_run == runs_.end()) return nullptr;
  const auto found = of_run->second.subscriptions.find(id);
  return found != of_run->second.subscriptions.end() ? &found->second : nullptr;
}

bool Rounds::IsRecent(const std::optional<Clock::time_point>& time) const {
  return time && Seconds(now_ - *time).count() < kMemorySeconds;
}

int Rounds::SlownessOf(const Member& member) const {
  return member.slowed &&
                 Seconds(now_ - *member.slowed).count() < member.slow_seconds
             ? member.slowness
             : 0;
}

Rounds::Standing Rounds::StandingOf(const SubscriptionId& id,
                                    const Subscription& subscription) const {
  const Member& member = members_.at(id.member);
  const bool failing =
      subscription.failures > 1 || generations_.IsDoubtful(id.member);
  return {failing ? id.member : "", SlownessOf(member),
          generations_.IsNewcomer(id.member)};
}

std::string Rounds::NameOf(const std::string& id) const {
  return Quoted(members_.at(id).site.name);
}

bool Rounds::HaveWhole(const std::string& run,
                       std::span<const SubscriptionId> ids,
                       uint64_t draft) const {
  return !ids.empty() &&
         std::ranges::all_of(ids, [&](const SubscriptionId& id) {
           const Subscription* subscription = Find(run, id);
           if (subscription == nullptr || subscription->leaving ||
               !subscription->copies.contains(draft))
             return false;
           const HeldCopy& copy = subscription->copies.at(draft);
           return static_cast<bool>(
               copy.schedule->schedule.whole[copy.receiver]);
         });
}

std::vector<std::string> Rounds::Awaiting(const std::string& run,
                                          std::span<const SubscriptionId> ids,
                                          const HeldVersion& version) const {
  std::set<std::string> names;
  for (const SubscriptionId& id : ids) {
    if (!members_.contains(id.member)) continue;
    const Subscription* subscription = Find(run, id);
    // The news of a subscription takes another stream than its subscriber's.
    if (subscription == nullptr
            ? id.number > members_.at(id.member).last_subscription
            : !subscription->leaving &&
                  subscription->definition == version.definition_number &&
                  !subscription->copies.contains(version.draft)) {
      names.insert(NameOf(id.member));
    }
  }
  return {names.begin(), names.end()};
}

std::optional<uint64_t> Rounds::InStep(const std::string& run,
                                       std::span<const SubscriptionId> ids,
                                       uint64_t at_least) const {
  const auto all = [&](const auto& test) {
    return std::ranges::all_of(ids, [&](const SubscriptionId& id) {
      const Subscription* subscription = Find(run, id);
      return subscription != nullptr && test(id, *subscription);
    });
  };
  if (!all([](const auto&, const Subscription& one) { return !one.leaving; }))
    return 0;
  const Holdings& holdings = *holdings_of_(run);
  for (auto entry = holdings.held().rbegin(); entry != holdings.held().rend();
       ++entry) {
    const HeldVersion& version = entry->second;
    const auto gets_it = [&](const auto&, const Subscription& one) {
      return one.copies.contains(version.draft) ||
             (one.round != 0 && rounds_.at(one.round).draft == version.draft);
    };
    if (version.record.number() >= at_least && all(gets_it))
      return version.record.number();
  }
  const uint64_t current = holdings.retain().current();
  const auto can_begin = [&](const SubscriptionId& id,
                             const Subscription& one) {
    const uint64_t ahead = one.round != 0
                               ? one.round
                               : RoundAhead(run, StandingOf(id, one), current);
    return ahead == 0 || rounds_.at(ahead).draft == current ||
           (one.round == 0 && HasWaitedEnough(one));
  };
  return all(can_begin) ? std::optional<uint64_t>(0) : std::nullopt;
}

LinkState Rounds::Describe() const {
  const double moment = timeout_ / 20;
  LinkState state = {generations_.newest(), last_failure_,
                     generations_.Awaited(moment, now_)};
  for (const auto& [number, round] : rounds_) {
    if (!state.awaited.empty() || round.watch == nullptr) continue;
    // Progress comes with the heartbeats.
    if (const auto hop = round.watch->Stalled(timeout_ / 4, now_))
      state.awaited = Describe(*hop);
  }
  return state;
}

}  // namespace unstick
