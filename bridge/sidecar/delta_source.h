// Codes a streaming subscriber's buckets as changes from the version that it
// holds. That version is not leased: once its buffer is needed for another, the
// rest goes whole.
#ifndef UNSTICK_BRIDGE_SIDECAR_DELTA_SOURCE_H_
#define UNSTICK_BRIDGE_SIDECAR_DELTA_SOURCE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "bridge/sidecar/delta_choice.h"
#include "bridge/sidecar/lease.h"
#include "bridge/sidecar/sidecar.h"
#include "bridge/sidecar/slices.h"

namespace unstick {

class DeltaSource {
 public:
  DeltaSource(const Sidecar& sidecar, const Cancelled& cancelled);

  // Before each load, with what the subscriber offered.
  void Begin(const Lease& lease, const v1::Base& offer);
  // Nothing if the bucket must go whole. `next` has its bytes.
  std::optional<std::string> Encode(const Lease& lease, Slices& slices,
                                    const Bucket& bucket,
                                    const std::byte* next);
  // After a streamed load that was verified. Its version is the next base.
  void NoteLoaded(const Lease& lease, uint64_t bytes, double seconds);

 private:
  struct Base {
    std::shared_ptr<const Holders> holders;
    uint64_t draft = 0;
    uint64_t step = 0;
    std::shared_ptr<const void> spared = {};
  };

  absl::StatusOr<std::shared_ptr<SharedBuffer>> PackBase(const Lease& lease,
                                                         const Bucket& bucket);
  absl::Status FetchBase(const Lease& lease, const Bucket& bucket,
                         const SharedBuffer& to);

  const Sidecar& sidecar_;
  const Cancelled& cancelled_;
  Staging::Area packed_;
  Staging::Area landing_;
  uint64_t room_ = 0;  // Of each. It only grows, so that they are kept.
  DeltaChoice choice_;
  Base base_;

  // Of this load.
  bool offered_ = false;
  bool always_ = false;
  bool active_ = false;
  bool used_ = false;
  bool cut_short_ = false;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_DELTA_SOURCE_H_
