// Who subscribes, and what each last proved that it holds. Thread-safe.
#ifndef UNSTICK_BRIDGE_COORDINATOR_SUBSCRIBERS_H_
#define UNSTICK_BRIDGE_COORDINATOR_SUBSCRIBERS_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "bridge/coordinator/readers.h"
#include "unstick/v1/control.pb.h"

namespace unstick {

// Takes out of a status what it says of versions that mean nothing now.
void ForgetHeld(v1::SubscriberStatus& status);

class Subscribers {
 public:
  using Entry = std::pair<std::string, v1::SubscriberStatus>;  // With its run.

  struct Row {
    std::string run;
    v1::SubscriberStatus status;
    // When it connected, or last waited for a version. Its lag is no older.
    Clock::time_point since;
    Readers readers = {};
  };

  // Returns the id for the other calls. Takes the place of a subscriber of the
  // same name that has left, if it had that rank or one that is no more.
  uint64_t Add(const std::string& run, const v1::SubscriberStatus& status);
  void Update(uint64_t id, const v1::SubscriberStatus& status,
              Readers readers = {});
  // A named subscriber stays listed, as disconnected.
  void Leave(uint64_t id);
  // Those that have this name now are not listed once they are disconnected.
  void Dismiss(const std::string& run, const std::string& name);
  // The run has been deleted, so nobody holds a version of it.
  void ForgetRun(const std::string& run);

  // By run, how many ranks are connected.
  std::map<std::string, uint32_t> Connected() const;
  // Sorted by name and rank.
  std::vector<Row> Snapshot() const;
  // One subscriber's ranks.
  std::vector<Entry> Named(const std::string& run,
                           const std::string& name) const;
  // What those of its ranks read that are connected.
  Readers ReadersOf(const std::string& run, const std::string& name) const;
  // The quoted names of those that are loading a version below this.
  std::vector<std::string> LoadingBelow(const std::string& run,
                                        uint64_t version) const;

 private:
  mutable Mutex mutex_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Row> rows_ ABSL_GUARDED_BY(mutex_);
  std::set<uint64_t> dismissed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_SUBSCRIBERS_H_
