// Carries one round's parcels over a link: it packs what starts here, and
// passes each piece on as it arrives.
#ifndef UNSTICK_BRIDGE_RELAY_PIECE_RELAY_H_
#define UNSTICK_BRIDGE_RELAY_PIECE_RELAY_H_

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bridge/relay/duties.h"
#include "bridge/relay/local_weights.h"
#include "bridge/relay/meter.h"
#include "bridge/transport/link.h"

namespace unstick {

// Weights over a sidecar's links, without the digests.
struct ByteCounts {
  std::atomic<uint64_t> sent = 0;
  std::atomic<uint64_t> received = 0;
};

// This sidecar's end of one duty.
struct DutyEnd {
  std::optional<LocalWeights> source = {};
  const Copy* copy = nullptr;
  // For each cell, the digest of what has passed through: as it was packed, and
  // as it was found here.
  std::vector<Digest> packed = {};
  std::vector<Digest> found = {};
};

struct PieceRelay {
  // After a failure the link must be closed before any buffer is reused.
  absl::Status Run(std::span<const Parcel> parcels,
                   std::span<DutyEnd> ends) const;

  Device& device;
  Link& link;
  const v1::Order& order;
  const Duties& duties;
  uint64_t bucket_size;
  Meter& meter;
  ByteCounts& counts;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_PIECE_RELAY_H_
