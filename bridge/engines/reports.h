// What the reports of an engine's ranks amount to. It does no I/O.
#ifndef UNSTICK_BRIDGE_ENGINES_REPORTS_H_
#define UNSTICK_BRIDGE_ENGINES_REPORTS_H_

#include <map>
#include <span>
#include <string>
#include <vector>

#include "bridge/engines/route.h"

namespace unstick {

using Reports = std::map<uint32_t, v1::LoadReport>;  // By rank.

// The answers to one order. kUnavailable names the ranks that gave none.
// `ranks` may be 0, and then the ranks' own count is believed.
absl::StatusOr<Reports> ReportsFor(const std::string& request, uint32_t ranks,
                                   std::span<const Subscribers::Entry> rows);

// Refuses tensors that no rank takes, and parameters that nothing fills.
absl::Status JudgeMatch(const Reports& reports, const v1::EngineSpec& spec);

// Refuses an adapter of which no rank takes some tensor.
absl::Status JudgeAdapterMatch(const Reports& reports,
                               const AdapterSupport& support);

// kDataLoss unless every rank holds that version. An error of a rank that still
// holds it is kUnavailable.
absl::Status JudgeHolding(const Reports& reports, uint64_t version);

// The same after a read-back, where a rank's reason is that weights are wrong.
absl::Status JudgeCheck(const Reports& reports, uint64_t version);

// Marks a kDataLoss as wrong weights, which raises that alarm.
absl::Status AsWrongWeights(const absl::Status& status);
bool IsWrongWeights(const absl::Status& status);

// JudgeMatch and JudgeHolding, and that every tensor that was sent is accounted
// for.
absl::StatusOr<Proof> JudgeLoad(const Reports& reports, const Update& update,
                                const v1::EngineSpec& spec);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_REPORTS_H_
