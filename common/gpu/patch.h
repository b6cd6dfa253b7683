// Applies a delta to callers' tensors, wherever they are.
#ifndef UNSTICK_GPU_PATCH_H_
#define UNSTICK_GPU_PATCH_H_

#include <cstddef>
#include <span>

#include "gpu/tensors.h"

namespace unstick::gpu {

// If a piece leaves its view, this fails and writes nothing. A damaged code is
// no error: the digests show it, and the sidecar then sends the slices whole.
absl::Status Patch(std::span<const PlacedView> views,
                   std::span<const Piece> pieces,
                   std::span<const std::byte> code);

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_PATCH_H_
