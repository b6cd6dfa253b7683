// The definitions and digests of leased versions. A sidecar asks for each once,
// however many of its subscribers need it. Thread-safe.
#ifndef UNSTICK_BRIDGE_SIDECAR_DESCRIPTIONS_H_
#define UNSTICK_BRIDGE_SIDECAR_DESCRIPTIONS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "bridge/sidecar/lease.h"

namespace unstick {

class Descriptions {
 public:
  using Ask = std::function<absl::StatusOr<v1::ConnectSubscriberResponse>(
      const v1::ConnectSubscriberRequest&)>;

  // Fills in the lease's definition and digests, by its numbers.
  absl::Status Fill(Lease& lease, bool with_files, const Ask& ask);

 private:
  Mutex mutex_;
  std::set<std::string> asking_ ABSL_GUARDED_BY(mutex_);  // Runs.
  // By number, and whether it has its files.
  std::map<std::pair<uint64_t, bool>, std::weak_ptr<const Definition>>
      definitions_ ABSL_GUARDED_BY(mutex_);
  // By draft.
  std::map<uint64_t, std::weak_ptr<const std::vector<Digest>>> digests_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_DESCRIPTIONS_H_
