// Where a version's tensors lie in its buffer, and the passes and copies that
// reach them. Tensors are stored whole, however they were sharded, so `changed`
// can be counted across a change of world size.
#ifndef UNSTICK_BRIDGE_SIDECAR_STORAGE_H_
#define UNSTICK_BRIDGE_SIDECAR_STORAGE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/core/pass.h"
#include "kernels/core/stream.h"
#include "model/definition.h"
#include "model/layout.h"

namespace unstick {

struct Storage {
  explicit Storage(std::shared_ptr<const Definition> of);

  const Tensor& tensor(size_t position) const {
    return definition->manifest.tensors()[position];
  }
  // In bytes, of the tensor's element `index`.
  uint64_t OffsetOf(size_t position, uint64_t index) const {
    return offsets[position] + index * SizeOf(tensor(position).served_dtype());
  }

  std::shared_ptr<const Definition> definition;
  std::vector<uint64_t> offsets;
  std::vector<uint64_t> keys;  // TensorKey() of each.
  uint64_t size = 0;
};

uint64_t StorageSize(const Manifest& manifest);

// Adds the jobs that take `part` of a shard, packed at `source`, into `draft`.
// `draft` is null for a replica, and `previous` if there is none.
void AddIngestJobs(const Storage& storage, size_t tensor, const Region& region,
                   FlatRange part, const std::byte* source, std::byte* draft,
                   const std::byte* previous, std::vector<PassJob>& jobs);

// Adds the jobs that digest a region of a stored tensor.
void AddDigestJobs(const Storage& storage, size_t tensor, const Region& region,
                   const std::byte* stored, std::vector<PassJob>& jobs);

// The copies out of the buffer that fill `part` of slice number `slice`.
std::vector<Piece> PiecesOf(const Storage& storage, size_t tensor,
                            const Region& region, FlatRange part, size_t slice);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_STORAGE_H_
