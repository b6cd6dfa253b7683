// Decides whether parts that came from disk make up a version of the ledger.
#ifndef UNSTICK_BRIDGE_COORDINATOR_ASSEMBLY_H_
#define UNSTICK_BRIDGE_COORDINATOR_ASSEMBLY_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "model/placement.h"

namespace unstick {

struct RestoredPart {
  Holding holding;
  std::vector<Digest> digests;  // For each extent.
  uint64_t origin = 0;          // The draft as which it was committed.
};

struct Assembly {
  std::vector<size_t> parts;  // The positions of those that are used.
  std::vector<Digest> tensor_digests;
};

// kNotFound while elements are missing. `digest` is the ledger's, or empty for
// parts that have not been read, whose digests are all zero.
absl::StatusOr<Assembly> Assemble(const Manifest& manifest,
                                  const std::string& digest,
                                  std::span<const RestoredPart* const> parts);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_COORDINATOR_ASSEMBLY_H_
