// Codes a streaming subscriber's buckets as changes from the version that it
// holds. That version is not leased: once its buffer is needed for another, the
// rest goes whole.
#ifndef UNSTICK_BRIDGE_SIDECAR_DELTA_SOURCE_H_
#define UNSTICK_BRIDGE_SIDECAR_DELTA_SOURCE_H_

#include <array>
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

// What a load reads in its sidecar.
using Supplies = std::array<std::optional<LocalWeights>, 2>;
inline constexpr size_t kOwnShards = 0;
inline constexpr size_t kStoredCopy = 1;

class DeltaSource {
 public:
  explicit DeltaSource(const Sidecar& sidecar);

  // Before each load, with what the subscriber offered.
  void Begin(const v1::Base& offer);
  // Nothing if the bucket must go whole. `next` has its bytes, from that
  // supply.
  std::optional<std::string> Encode(const Lease& lease, Slices& slices,
                                    const Supplies& supplies, size_t supply,
                                    const Bucket& bucket,
                                    const std::byte* next);
  // After a streamed load that was verified. Its version is the next base.
  void NoteLoaded(const Lease& lease, const Supplies& supplies, uint64_t bytes,
                  double seconds);
  void ForgetBase() { base_ = {}; }

 private:
  struct Base {
    Supplies supplies;
    uint64_t step = 0;
    std::shared_ptr<const void> spared = {};
  };

  absl::StatusOr<std::shared_ptr<SharedBuffer>> PackBase(
      const LocalWeights& base, const Bucket& bucket);

  const Sidecar& sidecar_;
  Staging::Area packed_;
  uint64_t room_ = 0;  // It only grows, so that the buffer is kept.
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
