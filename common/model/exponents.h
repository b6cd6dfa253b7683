// The part of a plan that settles which tensors are served in fp8, and how.
#ifndef UNSTICK_MODEL_EXPONENTS_H_
#define UNSTICK_MODEL_EXPONENTS_H_

#include <span>
#include <string>
#include <vector>

#include "model/shard_plan.h"

namespace unstick {

// Gives the fp8 tensors of `into` their exponents: as the ranks name them, or
// else those of `run`, or else the least that their masters allow. It also adds
// their scales.
absl::Status TakeExponents(std::span<const Declaration> ranks,
                           const Definition* run, Definition& into);

void WarnOfFp8Choice(const Patterns& quantize, const Definition& definition,
                     std::vector<std::string>& warnings);

}  // namespace unstick

#endif  // UNSTICK_MODEL_EXPONENTS_H_
