// The calls of StatsService, answered in this process or passed on to the
// coordinator. Thread-safe.
#ifndef UNSTICK_BRIDGE_STATS_API_H_
#define UNSTICK_BRIDGE_STATS_API_H_

#include "base/status.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {

class StatsApi {
 public:
  virtual ~StatsApi() = default;

  virtual absl::Status GetStats(const v1::GetStatsRequest& request,
                                v1::GetStatsResponse& response) = 0;
  virtual absl::Status GetAlarms(const v1::GetAlarmsRequest& request,
                                 v1::GetAlarmsResponse& response) = 0;
  virtual absl::Status ReportMismatch(const v1::ReportMismatchRequest& request,
                                      v1::ReportMismatchResponse& response) = 0;
  virtual absl::Status ReportWait(const v1::ReportWaitRequest& request,
                                  v1::ReportWaitResponse& response) = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_API_H_
