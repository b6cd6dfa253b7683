// Which rounds begin, with which sources, and the orders for them.
#include <algorithm>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "bridge/rounds/rounds.h"

namespace unstick {
namespace {

// A subscription that has left so many copies unread, for so long, gets no more
// until it is read again.
constexpr int kMostUnread = 3;
constexpr double kUnreadSeconds = 60;
constexpr size_t kLastingSchedules = 4;

absl::Status LostLease() {
  return TimedOut(
      "the load lost its lease: that ran out, or the trainer had waited long "
      "enough for the buffer");
}

// As Order.unchanged.
std::string UnchangedTensors(std::string_view before, std::string_view now) {
  const size_t count = now.size() / sizeof(Digest);
  std::string bits((count + 7) / 8, '\0');
  for (size_t i = 0; i < count; ++i) {
    if (before.substr(i * sizeof(Digest), sizeof(Digest)) ==
        now.substr(i * sizeof(Digest), sizeof(Digest))) {
      bits[i / 8] = static_cast<char>(bits[i / 8] | 1 << i % 8);
    }
  }
  return bits;
}

}  // namespace

Rounds::Claims Rounds::ClaimsOf(const std::string& run) const {
  Claims claims;
  for (const auto& [draft, version] : holdings_of_(run)->held()) {
    for (const auto& [number, lease] : version.leases) {
      for (const SubscriptionId& id : lease.readers.subscriptions)
        claims[id].insert(draft);
    }
  }
  return claims;
}

std::set<uint64_t> Rounds::MustKeep(const std::string& run,
                                    const SubscriptionId& id,
                                    const Claims& claims) const {
  std::set<uint64_t> drafts =
      claims.contains(id) ? claims.at(id) : std::set<uint64_t>();
  for (const auto& [number, round] : rounds_) {
    if (round.run != run || round.schedule == nullptr) continue;
    // A receiver that is done may yet lend to others of its round.
    if (std::ranges::count(round.receivers, id) > 0 ||
        std::ranges::count(round.schedule->request.sources, id,
                           &ScheduleRequest::From::id) > 0) {
      drafts.insert(round.draft);
    }
  }
  std::erase_if(drafts, [&](uint64_t draft) {
    return !Find(run, id)->copies.contains(draft);
  });
  return drafts;
}

uint64_t Rounds::DraftDue(const std::string& run, const SubscriptionId& id,
                          Subscription& subscription, const Claims& claims) {
  const Holdings& holdings = *holdings_of_(run);
  const auto is_due = [&](uint64_t draft) {
    const auto version = holdings.held().find(draft);
    return version != holdings.held().end() &&
           version->second.definition_number == subscription.definition &&
           !subscription.copies.contains(draft);
  };
  if (claims.contains(id)) {
    subscription.unread = 0;
    subscription.last_leased = now_;
    for (const uint64_t draft : claims.at(id)) {
      if (is_due(draft)) return draft;
    }
  }
  if (const uint64_t draft = subscription.window_of; draft != 0) {
    if (draft == subscription.given_up || !subscription.copies.empty())
      return 0;
    if (is_due(draft)) return draft;
    GiveUp(run, id, draft, LostLease());
    return 0;
  }
  const uint64_t current = holdings.retain().current();
  const bool is_unread =
      subscription.unread >= kMostUnread &&
      Seconds(now_ - subscription.last_leased).count() > kUnreadSeconds;
  return !is_unread && current != subscription.given_up && is_due(current)
             ? current
             : 0;
}

uint64_t Rounds::RoundAhead(const std::string& run, const Standing& standing,
                            uint64_t draft) const {
  for (const auto& [number, round] : rounds_) {
    if (round.run != run || round.window) continue;
    const bool will_feed_it =
        round.draft == draft && round.standing <= standing;
    const bool will_go_with_it =
        round.draft < draft && round.leading && round.standing == standing;
    if (will_feed_it || will_go_with_it) return number;
  }
  return 0;
}

bool Rounds::HasWaitedEnough(const Subscription& subscription) const {
  return subscription.held_back &&
         Seconds(now_ - *subscription.held_back).count() >= timeout_;
}

std::optional<Rounds::Uncompiled> Rounds::StartDue(const std::string& run) {
  const Claims claims = ClaimsOf(run);
  // By standing, draft, and for a window its subscription.
  std::map<std::tuple<Standing, uint64_t, SubscriptionId>,
           std::vector<SubscriptionId>>
      groups;
  for (auto& [id, subscription] : runs_.at(run).subscriptions) {
    const uint64_t draft =
        subscription.leaving ? 0 : DraftDue(run, id, subscription, claims);
    if (draft == 0 || subscription.round != 0 ||
        MustKeep(run, id, claims).size() >= subscription.room) {
      subscription.held_back.reset();
      continue;
    }
    groups[{StandingOf(id, subscription), draft,
            subscription.window_of != 0 ? id : SubscriptionId()}]
        .push_back(id);
  }
  for (auto& [key, ids] : groups) {
    const auto& [standing, draft, window] = key;
    const uint64_t ahead =
        window.number == 0 ? RoundAhead(run, standing, draft) : 0;
    bool overdue = false;
    for (const SubscriptionId& id : ids) {
      Subscription& subscription = runs_.at(run).subscriptions.at(id);
      if (!subscription.held_back) subscription.held_back = now_;
      overdue |= HasWaitedEnough(subscription) && claims.contains(id) &&
                 claims.at(id).contains(draft);
    }
    if (ahead != 0 && !overdue) {
      if (rounds_.at(ahead).draft < draft) LetOthersGoAhead(rounds_.at(ahead));
      continue;
    }
    Round round;
    round.run = run;
    round.draft = draft;
    round.standing = standing;
    round.window = window.number != 0;
    round.receivers = std::move(ids);
    if (auto uncompiled = Plan(std::move(round))) return uncompiled;
  }
  return std::nullopt;
}

std::optional<Rounds::Uncompiled> Rounds::Plan(Round planned) {
  Round& round = rounds_[++last_round_] = std::move(planned);
  Run& run = runs_.at(round.run);
  Holdings& holdings = *holdings_of_(round.run);
  const HeldVersion& version = holdings.held().at(round.draft);
  round.lease = holdings.Lease(round.draft, Clock::time_point::max());
  round.digests = version.digests;
  round.planned = now_;
  round.leading = std::ranges::none_of(run.subscriptions, [&](const auto& one) {
    return one.second.window_of == 0 &&
           one.second.copies.contains(round.draft) &&
           StandingOf(one.first, one.second) == round.standing;
  });
  for (const SubscriptionId& id : round.receivers)
    run.subscriptions.at(id).round = last_round_;
  ++changes_;
  Uncompiled uncompiled = RequestFor(round, version);
  const auto known =
      std::ranges::find_if(run.lasting, [&](const auto& schedule) {
        return schedule->request == uncompiled.request;
      });
  if (known == run.lasting.end()) return uncompiled;
  round.schedule = *known;
  run.lasting.splice(run.lasting.begin(), run.lasting, known);
  return std::nullopt;
}

Rounds::Uncompiled Rounds::RequestFor(const Round& round,
                                      const HeldVersion& version) const {
  Uncompiled uncompiled = {{version.placed}, {}};
  ScheduleRequest& request = uncompiled.request;
  const auto& subscriptions = runs_.at(round.run).subscriptions;
  std::set<std::string> hosts;
  for (const SubscriptionId& id : round.receivers) {
    request.receivers.push_back({id, subscriptions.at(id).slices});
    hosts.insert(members_.at(id.member).site.host);
  }
  const auto is_avoided = [&](const Member& member) {
    return IsRecent(member.blamed) ||
           SlownessOf(member) > round.standing.slowness;
  };

  // One fellow for each set of slices, and one on each of the receivers' hosts.
  std::set<std::tuple<const std::string*, bool, std::string>> taken;
  for (const auto& [id, fellow] : subscriptions) {
    if (fellow.leaving || fellow.window_of != 0 ||
        !fellow.copies.contains(round.draft))
      continue;
    const Member& member = members_.at(id.member);
    const std::string near =
        hosts.contains(member.site.host) ? member.site.host : "";
    if (!taken.emplace(fellow.slices.get(), is_avoided(member), near).second)
      continue;
    const HeldCopy& copy = fellow.copies.at(round.draft);
    request.sources.push_back(
        {id, copy.schedule->number, copy.receiver, is_avoided(member)});
    uncompiled.earlier[copy.schedule->number] = copy.schedule;
  }

  const size_t fellows = request.sources.size();
  const std::vector<bool> usable = holdings_of_(round.run)->Usable(version);
  for (size_t i = 0; i < usable.size(); ++i) {
    const std::string& id = version.placed->holders[i].id();
    if (usable[i] && members_.contains(id))
      request.sources.push_back({{id, 0}, 0, i, is_avoided(members_.at(id))});
  }
  // After failures, replicas do not share the work: the least suspect does it.
  if (const auto holders = std::span(request.sources).subspan(fellows);
      !round.standing.alone.empty()) {
    const auto best = std::ranges::min_element(
        holders, {},
        [&](const auto& from) { return members_.at(from.id.member).blamed; });
    for (ScheduleRequest::From& from : holders) from.avoided = &from != &*best;
  }
  for (const auto& from : request.sources)
    request.members[from.id.member] = members_.at(from.id.member).site;
  for (const auto& to : request.receivers)
    request.members[to.id.member] = members_.at(to.id.member).site;
  return uncompiled;
}

void Rounds::Install(
    absl::StatusOr<std::unique_ptr<CompiledSchedule>> compiled) {
  Round& round = rounds_.at(last_round_);
  if (compiled.ok()) {
    round.schedule = *std::move(compiled);
    round.schedule->number = ++last_schedule_;
    auto& lasting = runs_.at(round.run).lasting;
    if (!round.window) lasting.push_front(round.schedule);
    if (lasting.size() > kLastingSchedules) lasting.pop_back();
    return TryToOrder(last_round_);
  }
  absl::Status reason =
      absl::IsNotFound(compiled.status()) ? LostLease() : compiled.status();
  for (const v1::Holder& holder :
       holdings_of_(round.run)->held().at(round.draft).placed->holders) {
    // The client then tries again, and learns who is lost.
    if (absl::IsNotFound(compiled.status()) &&
        !members_.contains(holder.id())) {
      reason = Unavailable("sidecar {} held some of the version and is lost",
                           Quoted(holder.name()));
    }
  }
  for (const SubscriptionId& id : round.receivers)
    GiveUp(round.run, id, round.draft, reason);
  End(last_round_);
}

void Rounds::TryToOrder(uint64_t number) {
  Round& round = rounds_.at(number);
  Run& run = runs_.at(round.run);
  CompiledSchedule& schedule = *round.schedule;
  const Claims claims = ClaimsOf(round.run);
  std::vector<std::set<uint64_t>> kept;
  for (const SubscriptionId& id : round.receivers) {
    // A lease may have come since it was planned.
    if (kept.emplace_back(MustKeep(round.run, id, claims)).size() >=
        run.subscriptions.at(id).room)
      return End(number);
  }
  if (!schedule.linked.empty()) {
    round.generation = generations_.Take(schedule.linked, round.planned, now_);
    if (round.generation == 0) return;
  }

  std::map<std::string, v1::ConnectMemberResponse> orders;
  for (size_t i = 0; i < kept.size(); ++i) {
    const SubscriptionId& id = round.receivers[i];
    Subscription& subscription = run.subscriptions.at(id);
    if (!subscription.copies.empty() && kept[i].size() + 1 < subscription.room)
      kept[i].insert(subscription.copies.rbegin()->first);
    std::erase_if(subscription.copies, [&](const auto& copy) {
      return !kept[i].contains(copy.first);
    });
    v1::Order::Arrival& arrival =
        *orders[id.member].mutable_order()->add_arrivals();
    arrival.set_subscription(id.number);
    arrival.mutable_keep()->Add(kept[i].begin(), kept[i].end());
  }
  v1::Order common;
  common.set_round(number);
  common.set_run(round.run);
  common.set_draft(round.draft);
  common.set_schedule(schedule.number);
  AddBase(round, common);
  for (const auto& one : run.lasting) common.add_lasting(one->number);
  for (const auto& [other_number, other] : rounds_) {
    if (other.schedule != nullptr && other.watch == nullptr &&
        other_number != number)
      common.add_lasting(other.schedule->number);
  }
  for (auto& [id, part] : schedule.parts) {
    v1::Order& order = *orders[id].mutable_order();
    order.MergeFrom(common);
    if (!schedule.was_sent) order.mutable_duties()->Swap(&part.duties);
    if (schedule.linked.contains(id)) {
      order.set_generation(round.generation);
      for (const std::string& peer : part.peers)
        order.add_ranks(generations_.RankOf(round.generation, peer));
    }
    post_(id, std::move(orders[id]));
  }
  schedule.was_sent = true;
  round.watch = std::make_unique<RoundWatch>(schedule, timeout_, now_);
}

void Rounds::AddBase(const Round& round, v1::Order& order) const {
  const auto& candidates = Find(round.run, round.receivers[0])->copies;
  for (auto base = candidates.rbegin(); base != candidates.rend(); ++base) {
    const auto has_it = [&](const SubscriptionId& id) {
      const auto& copies = Find(round.run, id)->copies;
      return !Find(round.run, id)->doubts_base &&
             copies.contains(base->first) &&
             copies.at(base->first).schedule == round.schedule;
    };
    if (!std::ranges::all_of(round.receivers, has_it)) continue;
    order.set_base(base->first);
    order.set_unchanged(
        UnchangedTensors(*base->second.digests, *round.digests));
    return;
  }
}

}  // namespace unstick
