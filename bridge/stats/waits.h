// The waits of trainers that are going on now. Thread-safe.
#ifndef UNSTICK_BRIDGE_STATS_WAITS_H_
#define UNSTICK_BRIDGE_STATS_WAITS_H_

#include <map>
#include <string>

#include "base/mutex.h"
#include "base/wait.h"
#include "unstick/v1/control.pb.h"
#include "unstick/v1/stats.pb.h"

namespace unstick {

class Waits {
 public:
  // Starts, renews or ends the run's wait.
  void Take(const std::string& run, const v1::ReportWaitRequest& report);
  void AddNote(const v1::RunStatus& run, v1::GetAlarmsResponse& response);

 private:
  struct Wait {
    v1::ReportWaitRequest report;
    Clock::time_point heard;
  };

  void DropSilent() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::map<std::string, Wait> waits_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_WAITS_H_
