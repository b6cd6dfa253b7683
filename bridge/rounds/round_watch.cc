#include "bridge/rounds/round_watch.h"

#include <algorithm>
#include <utility>

namespace unstick {
namespace {

// In peer timeouts: a hop is slow if, at its rate over the first, its backlog
// would take the second.
constexpr double kRateWindow = 0.5;
constexpr double kLongestBacklog = 1.5;
// Of a peer timeout, or of the time that the first receiver took.
constexpr double kStraggling = 0.25;
// Fresh memory is allocated and pinned at least this fast.
constexpr double kSetUpBytesPerSecond = 5e8;

double Between(Clock::time_point start, Clock::time_point end) {
  return Seconds(end - start).count();
}

}  // namespace

RoundWatch::RoundWatch(const CompiledSchedule& schedule, double timeout,
                       Clock::time_point now)
    : schedule_(schedule), timeout_(timeout), start_(now), moved_(now) {
  for (const auto& [id, part] : schedule.parts) work_[id] = 0;
}

std::optional<RoundWatch::Hop> RoundWatch::TakeProgress(
    const std::string& id, const v1::Progress& progress,
    Clock::time_point now) {
  if (!IsPending(id)) return std::nullopt;
  const uint64_t work_before = std::exchange(work_[id], progress.work());
  if (work_before != progress.work()) moved_ = now;
  if (work_before == 0 &&
      progress.work() > 0) {  // They may have waited for its set-up.
    for (auto& [hop, backlog] : backlogs_) backlog.moved = now;
  }
  const std::vector<std::string>& peers = schedule_.parts.at(id).peers;
  for (const v1::Progress::Hop& news : progress.hops()) {
    if (news.peer() >= peers.size()) continue;
    Hop hop = {id, peers[news.peer()]};
    if (news.backlog() == 0) {
      backlogs_.erase(hop);
      continue;
    }
    const Backlog fresh = {now, news.sent(), now, news.sent()};
    Backlog& backlog = backlogs_.try_emplace(hop, fresh).first->second;
    if (backlog.sent == news.sent()) continue;  // That is for Stalled.
    // A receiver's time to set up says nothing of its link.
    if (backlog.sent == 0) backlog = fresh;
    backlog.sent = news.sent();
    backlog.moved = now;
    const double seconds = Between(backlog.since, now);
    if (seconds < kRateWindow * timeout_) continue;
    const double rate =
        static_cast<double>(backlog.sent - backlog.sent_before) / seconds;
    if (static_cast<double>(news.backlog()) > rate * kLongestBacklog * timeout_)
      return hop;
    backlog = fresh;
  }
  return std::nullopt;
}

void RoundWatch::NoteDone(const std::string& id, Clock::time_point now) {
  work_.erase(id);
  std::erase_if(backlogs_,
                [&](const auto& entry) { return entry.first.from == id; });
  moved_ = now;
  const auto receives = [&](const ScheduleRequest::To& to) {
    return to.id.member == id;
  };
  if (!first_done_ &&
      std::ranges::any_of(schedule_.request.receivers, receives))
    first_done_ = now;
}

bool RoundWatch::IsStraggling(Clock::time_point now) const {
  return first_done_ &&
         Between(*first_done_, now) >
             kStraggling * std::max(timeout_, Between(start_, *first_done_));
}

double RoundWatch::Patience() const {
  const bool setting_up = std::ranges::any_of(
      work_, [](const auto& entry) { return entry.second == 0; });
  const uint64_t bytes =
      setting_up ? std::ranges::max(schedule_.schedule.sizes) : 0;
  return timeout_ + static_cast<double>(bytes) / kSetUpBytesPerSecond;
}

std::optional<RoundWatch::Hop> RoundWatch::Stalled(
    double seconds, Clock::time_point now) const {
  for (const auto& [hop, backlog] : backlogs_) {
    if (Between(backlog.moved, now) >= seconds) return hop;
  }
  if (IsOver() || Between(moved_, now) < seconds) return std::nullopt;
  const auto least =
      std::ranges::min_element(work_, {}, [&](const auto& entry) {
        return std::pair(schedule_.parts.at(entry.first).supplier.empty(),
                         entry.second);
      });
  const CompiledSchedule::Part& part = schedule_.parts.at(least->first);
  if (!part.supplier.empty()) return Hop{part.supplier, least->first};
  return Hop{least->first, part.peers.empty() ? least->first : part.peers[0]};
}

}  // namespace unstick
