// Turns parts of a caller's tensor, contiguous or not, into two-dimensional
// copies. It only does arithmetic on the pointers.
#ifndef UNSTICK_GPU_COPIES_H_
#define UNSTICK_GPU_COPIES_H_

#include <cstddef>
#include <vector>

#include "kernels/core/copy.h"
#include "kernels/cpu/view.h"

namespace unstick::gpu {

// The copies that pack `part` of the view at `to`.
void AddReads(const cpu::View& view, FlatRange part, std::byte* to,
              std::vector<CopyJob>& jobs);

// The copies that carry out a piece, which must fit.
void AddWrites(const cpu::View& view, const Piece& piece,
               const std::byte* buffer, std::vector<CopyJob>& jobs);

}  // namespace unstick::gpu

#endif  // UNSTICK_GPU_COPIES_H_
