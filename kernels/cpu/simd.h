// One job on one thread, with the best instruction set of this processor.
#ifndef UNSTICK_KERNELS_CPU_SIMD_H_
#define UNSTICK_KERNELS_CPU_SIMD_H_

#include "kernels/core/pass.h"

namespace unstick::cpu {

Tally SimdPass(const PassJob& job, Draw draw);

// The same bits, without the digest and the counts.
void SimdRound(const PassJob& job, Draw draw);

// The Highway target in use, such as "AVX2".
const char* SimdTarget();

}  // namespace unstick::cpu

#endif  // UNSTICK_KERNELS_CPU_SIMD_H_
