// Copies and digests of callers' tensors, contiguous or not.
#ifndef UNSTICK_KERNELS_CPU_VIEW_H_
#define UNSTICK_KERNELS_CPU_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/digest.h"
#include "kernels/core/region.h"
#include "kernels/core/stream.h"

namespace unstick::cpu {

// `count` elements in host memory, which the view does not own.
struct View {
  std::byte* data = nullptr;
  uint64_t element_size = 0;
  uint64_t count = 0;
  // Both empty if the elements are packed. Strides count bytes.
  std::span<const uint64_t> extents = {};
  std::span<const int64_t> strides = {};
};

// `part` numbers the view's elements in row-major order.
void ReadView(const View& view, FlatRange part, std::byte* to);
void WriteView(const View& view, FlatRange part, const std::byte* from);

// Carries out the pieces, each of which has passed PieceFits.
void Scatter(std::span<const View> views, std::span<const Piece> pieces,
             std::span<const std::byte> buffer, int threads);

// The digest of each view, whose elements lie at strips[i] of their tensor.
std::vector<Digest> DigestViews(std::span<const View> views,
                                std::span<const std::vector<Strip>> strips,
                                int threads);

// Scatter and then DigestViews. Where nothing else could write to the same
// bytes, each part is read back as soon as it is written, from the cache.
std::vector<Digest> ScatterAndDigest(std::span<const View> views,
                                     std::span<const std::vector<Strip>> strips,
                                     std::span<const Piece> pieces,
                                     std::span<const std::byte> buffer,
                                     int threads);

}  // namespace unstick::cpu

#endif  // UNSTICK_KERNELS_CPU_VIEW_H_
