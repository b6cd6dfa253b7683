// The pass in its plainest form, which the tuned kernels must equal.
#ifndef UNSTICK_KERNELS_CORE_REFERENCE_H_
#define UNSTICK_KERNELS_CORE_REFERENCE_H_

#include "kernels/core/pass.h"

namespace unstick {

Tally ReferencePass(const PassJob& job, Draw draw);

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_REFERENCE_H_
