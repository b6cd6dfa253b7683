#include "bridge/web/history.h"

#include <algorithm>
#include <numeric>

namespace unstick::web {
namespace {

constexpr uint64_t kMostPoints = 200;

// A trainer that reports every 2, 4 or 10 versions must not fall between all
// of the points.
uint64_t SpaceFor(uint64_t versions) {
  uint64_t space = (versions + kMostPoints - 1) / kMostPoints;
  while (std::gcd(space, 10) != 1) ++space;
  return space;
}

}  // namespace

absl::StatusOr<v1::GetStatsResponse> ReadHistory(StatsApi& stats,
                                                 const std::string& run,
                                                 uint64_t newest) {
  v1::GetStatsRequest request;
  request.set_run(run);
  request.set_brief(true);
  request.set_newest(std::min(newest, kRecentVersions));
  v1::GetStatsResponse recent;
  RETURN_IF_ERROR(stats.GetStats(request, recent));
  const uint64_t wanted = std::min(newest, recent.last());
  if (wanted <= kRecentVersions) return recent;

  // Multiples of the space, so that the points stay put as the run goes on.
  const uint64_t space = SpaceFor(wanted - kRecentVersions);
  const uint64_t from = (recent.last() - wanted) / space;
  const uint64_t to = (recent.last() - kRecentVersions) / space;
  request.clear_newest();
  request.set_last(to * space);
  v1::GetStatsResponse all;
  for (uint64_t done = from; done < to; done = from + all.versions_size()) {
    request.set_first(done * space + 1);
    request.set_points(to - done);
    v1::GetStatsResponse page;
    RETURN_IF_ERROR(stats.GetStats(request, page));
    all.MergeFrom(page);
    if (page.next() == 0) break;
  }
  all.MergeFrom(recent);
  all.clear_next();
  return all;
}

}  // namespace unstick::web
