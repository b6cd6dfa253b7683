// How the trainer's and the engine's probabilities differ. Tokens add up to
// sums, sums merge, and ratios are taken last. Every figure is finite.
#ifndef UNSTICK_FIGURES_MISMATCH_H_
#define UNSTICK_FIGURES_MISMATCH_H_

#include <cstdint>

#include "base/status.h"
#include "unstick/v1/mismatch_sums.pb.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {

// A lag beyond this, either way, counts as this.
inline constexpr int64_t kLargestLag = 32;

// One entry for each lag, or what is wrong with the report. `current` is the
// run's last version.
absl::StatusOr<v1::MismatchRecord> SumsOf(
    const v1::ReportMismatchRequest& report, uint64_t current);

// Merges the entries that have the same lag.
void Merge(const v1::MismatchRecord& from, v1::MismatchRecord& into);

// Adds only what the means are made from.
void AddBands(const v1::MismatchSums& from, v1::MismatchSums& into);

// Null if there is no such entry.
const v1::MismatchSums* AtLagZero(const v1::MismatchRecord& record);

v1::Mismatch MismatchOf(const v1::MismatchSums& sums);

// The token count and the means, without outliers: at most one token, and one
// more in each 10,000, whose log-probabilities are 1 or more apart.
v1::Mismatch MismatchWithoutOutliers(const v1::MismatchSums& sums);

}  // namespace unstick

#endif  // UNSTICK_FIGURES_MISMATCH_H_
