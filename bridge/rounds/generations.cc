#include "bridge/rounds/generations.h"

#include <algorithm>

#include "base/text.h"
#include "bridge/transport/rules.h"

namespace unstick {
namespace {

// In peer timeouts: how long a round waits for busy links before it gets its
// own, and how long those are kept unused.
constexpr double kBusyPatience = 0.1;
constexpr double kSpareIdleness = 8;
// Also in peer timeouts: how long to wait for more members to join.
constexpr double kJoinPatience = 0.1;
// Each is a process, and on a GPU a context.
constexpr int kMostLinksOfMember = 3;

}  // namespace

std::vector<std::set<uint32_t>> Greetings(
    std::span<const Generations::Site> ranks) {
  std::vector<std::set<uint32_t>> greetings(ranks.size());
  for (uint32_t rank = 0; rank < ranks.size() && ranks[rank].on_gpu; ++rank) {
    bool has_distant = false;
    for (uint32_t step = 1; step < ranks.size(); ++step) {
      const uint32_t peer = (rank + step) % ranks.size();
      if (ranks[peer].maps_within == ranks[rank].maps_within ||
          (ranks[peer].machine != ranks[rank].machine &&
           std::exchange(has_distant, true)))
        continue;
      greetings[rank].insert(peer);
      greetings[peer].insert(rank);
    }
  }
  return greetings;
}

bool Generations::Generation::Has(const MemberIds& ids) const {
  return std::ranges::all_of(
      ids, [&](const std::string& id) { return ranks.contains(id); });
}

void Generations::Add(const std::string& id, std::string name, std::string ip,
                      Site site) {
  gpu_has_joined_ |= site.on_gpu;
  members_[id] = {std::move(name), std::move(ip), std::move(site)};
}

std::vector<uint64_t> Generations::Remove(const std::string& id) {
  std::vector<uint64_t> closed;
  for (const auto& [number, generation] : generations_) {
    if (generation.ranks.contains(id)) closed.push_back(number);
  }
  for (const uint64_t number : closed) Close(number);
  members_.erase(id);
  return closed;
}

uint64_t Generations::Take(const MemberIds& needed, Clock::time_point since,
                           Clock::time_point now) {
  bool are_linked = false;
  for (auto entry = generations_.rbegin(); entry != generations_.rend();
       ++entry) {
    auto& [number, generation] = *entry;
    if (number == forming_ || !generation.Has(needed)) continue;
    are_linked = true;
    const MemberIds& busy = generation.busy;
    if (std::ranges::any_of(
            needed, [&](const std::string& id) { return busy.contains(id); }))
      continue;
    generation.busy.insert(needed.begin(), needed.end());
    // Their links work, whatever kept another generation from forming.
    for (const std::string& id : needed) members_.at(id).doubtful = false;
    return number;
  }
  const bool any_doubtful = std::ranges::any_of(
      needed, [&](const std::string& id) { return IsDoubtful(id); });
  const bool patient =
      are_linked && Seconds(now - since).count() < kBusyPatience * timeout_;
  if (forming_ == 0 && !patient && MakeRoomFor(needed))
    Form(needed, are_linked || any_doubtful, now);
  return 0;
}

bool Generations::HasRoom(const std::string& id) const {
  return std::ranges::count_if(generations_, [&](const auto& entry) {
           return entry.second.ranks.contains(id);
         }) < kMostLinksOfMember;
}

bool Generations::MakeRoomFor(const MemberIds& needed) {
  for (const std::string& id : needed) {
    if (HasRoom(id)) continue;
    const auto idle =
        std::ranges::find_if(generations_, [&](const auto& entry) {
          return entry.second.ranks.contains(id) && entry.second.busy.empty();
        });
    if (idle == generations_.end()) return false;
    Close(idle->first);
  }
  return true;
}

void Generations::Release(uint64_t generation, const std::string& id,
                          Clock::time_point now) {
  const auto found = generations_.find(generation);
  if (found != generations_.end() && found->second.busy.erase(id) > 0)
    found->second.since = now;
}

uint32_t Generations::RankOf(uint64_t generation, const std::string& id) const {
  const auto& ranks = generations_.at(generation).ranks;
  return ranks.contains(id) ? ranks.at(id) : 0;
}

void Generations::Form(const MemberIds& needed, bool spare,
                       Clock::time_point now) {
  forming_ = ++last_number_;
  Generation& generation = generations_[forming_];
  generation.spare = spare;
  generation.since = now;
  v1::ConnectMemberResponse order;
  v1::FormLink& form = *order.mutable_form();
  std::vector<Site> sites;
  for (const auto& [id, member] : members_) {
    // One that cannot be reached must not keep the others from forming.
    if (!needed.contains(id) && (spare || member.doubtful || !HasRoom(id)))
      continue;
    generation.ranks.emplace(id, generation.ranks.size());
    sites.push_back(member.site);
    if (!member.ip.empty()) form.set_peer_ip(member.ip);
  }
  form.set_generation(forming_);
  form.set_size(generation.ranks.size());
  const std::vector<std::set<uint32_t>> greetings = Greetings(sites);
  for (const auto& [id, rank] : generation.ranks) {
    form.set_rank(rank);
    form.mutable_greeted()->Assign(greetings[rank].begin(),
                                   greetings[rank].end());
    post_(id, order);
  }
}

// Once for each change. If it fails, a round that needs links tries again.
void Generations::FormAhead(Clock::time_point now) {
  if (std::exchange(gpu_has_joined_, false)) last_join_ = now;
  if (!last_join_ || forming_ != 0 ||
      Seconds(now - *last_join_).count() < kJoinPatience * timeout_)
    return;
  last_join_.reset();
  MemberIds all;
  std::set<std::string> apart;
  for (const auto& [id, member] : members_) {
    if (member.doubtful) continue;
    all.insert(id);
    apart.insert(member.site.maps_within);
  }
  const auto has_all = [&](const auto& entry) { return entry.second.Has(all); };
  if (apart.size() > 1 && std::ranges::none_of(generations_, has_all) &&
      MakeRoomFor(all))
    Form(all, /*spare=*/false, now);
}

void Generations::Introduce(uint64_t number, Generation& generation) {
  for (const auto& [id, rank] : generation.ranks) {
    v1::ConnectMemberResponse order;
    order.mutable_connect()->set_generation(number);
    for (const auto& [sender, endpoints] : generation.endpoints) {
      order.mutable_connect()->add_endpoints(
          endpoints.endpoints(static_cast<int>(rank)));
    }
    post_(id, std::move(order));
  }
  generation.endpoints.clear();
}

std::optional<Generations::Break> Generations::TakeReport(
    const std::string& id, const v1::LinkReport& report,
    Clock::time_point now) {
  const uint64_t number = report.generation();
  const auto found = generations_.find(number);
  if (found == generations_.end() || !found->second.ranks.contains(id))
    return std::nullopt;
  Generation& generation = found->second;
  const size_t size = generation.ranks.size();
  if (report.has_broken()) {
    return Fail(number, {id},
                fmt::format("the link of sidecar {} failed: {}",
                            Quoted(members_.at(id).name), report.broken()));
  }
  if (static_cast<size_t>(report.started().endpoints_size()) == size) {
    generation.endpoints[generation.ranks[id]] = report.started();
    if (generation.endpoints.size() == size) Introduce(number, generation);
  } else if (report.ready() && generation.ready.insert(id).second &&
             generation.ready.size() == size) {
    forming_ = 0;
    generation.since = now;
    for (const auto& [member, rank] : generation.ranks) {
      members_.at(member).proven = true;
      members_.at(member).doubtful = false;
    }
  }
  return std::nullopt;
}

MemberIds Generations::Late() const {
  const Generation& generation = generations_.at(forming_);
  MemberIds late;
  for (const auto& [id, rank] : generation.ranks) {
    if (generation.endpoints.empty() ? !generation.ready.contains(id)
                                     : !generation.endpoints.contains(rank))
      late.insert(id);
  }
  return late;
}

std::string Generations::Awaited(double seconds, Clock::time_point now) const {
  if (forming_ == 0 ||
      Seconds(now - generations_.at(forming_).since).count() < seconds)
    return "";
  std::vector<std::string> names;
  for (const std::string& id : Late())
    names.push_back(Quoted(members_.at(id).name));
  return fmt::format("the links of {} to form", JoinSome(names));
}

bool Generations::IsNeeded(uint64_t number, Clock::time_point now) const {
  const Generation& own = generations_.at(number);
  if (number == forming_ || !own.busy.empty()) return true;
  const bool long_idle =
      Seconds(now - own.since).count() >= kSpareIdleness * timeout_;
  if (own.spare) return !long_idle;
  return std::none_of(generations_.upper_bound(number), generations_.end(),
                      [&](const auto& newer) {
                        return newer.first != forming_ && !newer.second.spare &&
                               (long_idle || newer.second.Has(own.ready));
                      });
}

std::optional<Generations::Break> Generations::Tick(Clock::time_point now) {
  for (auto next = generations_.begin(); next != generations_.end();) {
    const uint64_t number = next++->first;
    if (!IsNeeded(number, now)) Close(number);
  }
  FormAhead(now);
  const double limit = kFormingTimeouts * timeout_;
  const std::string awaited = Awaited(limit, now);
  if (awaited.empty()) return std::nullopt;
  return Fail(forming_, Late(),
              fmt::format("waited {} s for {}", limit, awaited));
}

Generations::Break Generations::Fail(uint64_t number, MemberIds culprits,
                                     std::string reason) {
  const bool had_formed = number != forming_;
  for (const auto& [id, rank] : generations_.at(number).ranks) {
    Member& member = members_.at(id);
    if (!had_formed) member.doubtful = !member.proven || culprits.contains(id);
  }
  Close(number);
  return {number, had_formed, std::move(culprits), std::move(reason)};
}

void Generations::Close(uint64_t number) {
  const auto generation = generations_.extract(number);
  if (!generation) return;
  v1::ConnectMemberResponse order;
  order.set_close(number);
  for (const auto& [id, rank] : generation.mapped().ranks) post_(id, order);
  if (forming_ == number) forming_ = 0;
}

bool Generations::IsNewcomer(const std::string& id) const {
  return newest() != 0 && !members_.at(id).proven;
}

uint64_t Generations::newest() const {
  for (auto entry = generations_.rbegin(); entry != generations_.rend();
       ++entry) {
    if (entry->first != forming_) return entry->first;
  }
  return 0;
}

}  // namespace unstick
