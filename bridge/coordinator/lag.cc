#include "bridge/coordinator/lag.h"

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "proto/sync_words.h"

namespace unstick {

absl::StatusOr<v1::Lag> MeasureLag(Ledger& ledger, const v1::Version& current,
                                   uint64_t from, Clock::time_point since) {
  v1::Lag lag;
  lag.set_wanted(current.number());
  if (from >= current.number()) return lag;
  // The one that was taken, if any, and the one after it. If those have left
  // the history, the oldest that are left give the least that the lag can be.
  ASSIGN_OR_RETURN(std::vector<v1::Version> records,
                   ledger.ReadVersions(current.run(), BeforeCurrent(from), 2));
  if (records.size() > 1 && records[0].number() > from) records.pop_back();
  if (records.empty()) {
    return Internal("the ledger lacks version {} of run {}", from + 1,
                    Quoted(current.run()));
  }
  lag.set_versions(current.number() - from);
  lag.set_steps(current.step() -
                std::min(current.step(), records.front().step()));
  const double age =
      SecondsBetween(records.back().commit_time(), TimestampNow());
  lag.set_seconds(std::max(0.0, std::min(age, SecondsSince(since))));
  return lag;
}

}  // namespace unstick
