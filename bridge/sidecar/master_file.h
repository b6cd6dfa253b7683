// A publisher's memory file, from which its masters are read in place.
#ifndef UNSTICK_BRIDGE_SIDECAR_MASTER_FILE_H_
#define UNSTICK_BRIDGE_SIDECAR_MASTER_FILE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/file.h"
#include "kernels/core/stream.h"

namespace unstick {

class MasterFile {
 public:
  // Refuses a file that the shards do not fit, or that could shrink.
  static absl::StatusOr<MasterFile> Map(const Descriptor& file,
                                        std::vector<uint64_t> offsets,
                                        std::span<const StreamEntry> shards);

  const std::byte* ShardAt(size_t shard) const {
    return mapping_.bytes().data() + offsets_[shard];
  }

 private:
  Mapping mapping_;
  std::vector<uint64_t> offsets_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_MASTER_FILE_H_
