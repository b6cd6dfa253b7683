// What the C++ and Python clients do to callers' tensors, in host memory or on
// GPUs. With none on a GPU, CUDA is never started. All work has finished when a
// call returns.
#ifndef UNSTICK_GPU_TENSORS_H_
#define UNSTICK_GPU_TENSORS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gpu/gpu.h"
#include "kernels/cpu/view.h"

namespace unstick::gpu {

// The deadline of a client's own work on a GPU, which takes milliseconds.
inline constexpr double kWorkSeconds = 60;

struct PlacedView {
  cpu::View view;
  int gpu = kHost;
  Stream stream = nullptr;  // Where the caller's earlier work on it is.
};

// A buffer on a GPU serves views on that GPU and in host memory.
struct PlacedBuffer {
  std::span<std::byte> bytes;
  int gpu = kHost;
};

// Comes before any of the others. It also waits for views in pinned host
// memory.
absl::Status AwaitStreams(std::span<const PlacedView> views, double timeout);

// Fills a chunk with its parts. views[i] is the view of parts[i].
absl::Status Gather(std::span<const PlacedView> views,
                    std::span<const ChunkPart> parts, PlacedBuffer chunk);

// If a piece leaves the buffer or its view, this fails and writes nothing.
absl::Status Scatter(std::span<const PlacedView> views,
                     std::span<const Piece> pieces, PlacedBuffer buffer);

// The digest of each view, whose elements lie at strips[i] of their tensor.
absl::StatusOr<std::vector<Digest>> Digests(
    std::span<const PlacedView> views,
    std::span<const std::vector<Strip>> strips);

// Scatter and then Digests, for a load's last batch. In host memory that is one
// pass.
absl::StatusOr<std::vector<Digest>> ScatterAndDigest(
    std::span<const PlacedView> views,
    std::span<const std::vector<Strip>> strips, std::span<const Piece> pieces,
    PlacedBuffer buffer);

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_TENSORS_H_
