// The passes at the two ends of a transfer. Each is one launch, and gives the
// digest of every move.
#ifndef UNSTICK_BRIDGE_TRANSPORT_BUCKETS_H_
#define UNSTICK_BRIDGE_TRANSPORT_BUCKETS_H_

#include <cstddef>
#include <span>
#include <vector>

#include "bridge/device/device.h"
#include "model/routes.h"

namespace unstick {

// With a null `bucket`, it only digests.
absl::StatusOr<std::vector<Digest>> PackBucket(Device& device,
                                               std::span<const Move> moves,
                                               const std::byte* stored,
                                               std::byte* bucket);

// Of the moves where they lie in the bucket. Also copies them to the same
// places in `copy`, unless that is null.
absl::StatusOr<std::vector<Digest>> DigestBucket(Device& device,
                                                 std::span<const Move> moves,
                                                 const std::byte* bucket,
                                                 std::byte* copy);

// Adds each move's digest to the sum for its slice.
void AddBySlice(std::span<const Move> moves, std::span<const Digest> digests,
                std::span<Digest> sums);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_TRANSPORT_BUCKETS_H_
