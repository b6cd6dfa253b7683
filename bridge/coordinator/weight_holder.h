// What the coordinator asks of whoever keeps the weights.
#ifndef UNSTICK_BRIDGE_COORDINATOR_WEIGHT_HOLDER_H_
#define UNSTICK_BRIDGE_COORDINATOR_WEIGHT_HOLDER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/core/digest.h"
#include "model/definition.h"
#include "unstick/v1/model.pb.h"

namespace unstick {

// The coordinator calls with its lock held, so no method may wait.
class WeightHolder {
 public:
  virtual ~WeightHolder() = default;

  // Sets aside all the memory that the run can come to need.
  virtual absl::Status Reserve(const std::string& run, const Manifest& manifest,
                               uint32_t publishers) = 0;
  // The run has no publishers left.
  virtual void Unreserve(const std::string& run) = 0;

  // A run has one draft at most, which ends in Discard or Install.
  virtual void OpenDraft(const std::string& run, uint64_t draft,
                         std::shared_ptr<const Definition> definition) = 0;
  virtual void DiscardDraft(const std::string& run) = 0;
  virtual void InstallDraft(const v1::Version& version,
                            std::vector<Digest> tensor_digests) = 0;

  virtual bool Holds(const std::string& run, uint64_t version) = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_WEIGHT_HOLDER_H_
