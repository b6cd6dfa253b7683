// The passes at the two ends of a transfer. Each is one launch, and gives the
// digest of every move.
#ifndef UNSTICK_BRIDGE_TRANSPORT_BUCKETS_H_
#define UNSTICK_BRIDGE_TRANSPORT_BUCKETS_H_

#include <cstddef>
#include <span>
#include <vector>

#include "bridge/device/device.h"
#include "model/routes.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

// With a null `bucket`, it only digests.
absl::StatusOr<std::vector<Digest>> PackBucket(Device& device,
                                               std::span<const Move> moves,
                                               const std::byte* stored,
                                               std::byte* bucket);

// Also copies the bucket, unless `copy` is null.
absl::StatusOr<std::vector<Digest>> DigestBucket(Device& device,
                                                 std::span<const Move> moves,
                                                 const std::byte* bucket,
                                                 std::byte* copy);

// Asks a holder for the bucket's bytes in that draft.
v1::Fetch FetchOf(const Bucket& bucket, const std::string& holder,
                  const std::string& run, uint64_t draft);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_TRANSPORT_BUCKETS_H_
