// A version that a subscriber may read.
#ifndef UNSTICK_BRIDGE_SIDECAR_LEASE_H_
#define UNSTICK_BRIDGE_SIDECAR_LEASE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/wait.h"
#include "model/definition.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

struct Lease {
  // Fails once it has run out.
  absl::Status Check() const;

  std::string run;
  v1::Version record;
  uint64_t draft = 0;
  bool others_hold = false;  // These two are as in ConnectSubscriberResponse.
  uint64_t definition_number = 0;
  // It stays the same for as long as what it points to does.
  std::shared_ptr<const Definition> definition;
  std::shared_ptr<const std::vector<Digest>> tensor_digests;
  double seconds = 0;
  Clock::time_point end;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_LEASE_H_
