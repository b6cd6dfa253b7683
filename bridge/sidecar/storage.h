// What a sidecar's buffer holds of a version, and the pass that fills it.
#ifndef UNSTICK_BRIDGE_SIDECAR_STORAGE_H_
#define UNSTICK_BRIDGE_SIDECAR_STORAGE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "figures/sample.h"
#include "kernels/core/pass.h"
#include "model/placement.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

struct Storage {
  Definition definition;
  Holding holding;

  // Whether the same offsets mean the same elements.
  bool IsLaidOutLike(const Storage& other) const;
};

// Where one rank's shards go.
class Ingest {
 public:
  static absl::StatusOr<Ingest> Of(const v1::Assignment& assignment,
                                   std::shared_ptr<const Layout> layout);

  const std::shared_ptr<const Storage>& storage() const { return storage_; }

  // Adds the jobs that take `part` of a shard, packed at `source`, into
  // `draft`. `previous` is null if there is none.
  void AddJobs(size_t shard, FlatRange part, const std::byte* source,
               std::byte* draft, const std::byte* previous,
               std::vector<PassJob>& jobs) const;

  // Adds the picks for a job's sampled masters. The job's source lies in
  // `chunk`.
  void AddPicks(size_t shard, const PassJob& job, const std::byte* chunk,
                std::vector<uint32_t>& picks) const;

 private:
  struct Target {
    const Tensor* tensor;
    const Extent* extent;  // Null for a replica, which is only digested.
    PassJob like;          // All that its jobs have in common.
    TensorSample sample;
  };

  std::shared_ptr<const Storage> storage_;
  std::shared_ptr<const Layout> layout_;
  std::vector<Target> targets_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_STORAGE_H_
