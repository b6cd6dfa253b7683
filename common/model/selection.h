// Matches the slices that a subscriber wants against a manifest.
#ifndef UNSTICK_MODEL_SELECTION_H_
#define UNSTICK_MODEL_SELECTION_H_

#include <cstddef>
#include <vector>

#include "base/status.h"
#include "model/definition.h"
#include "model/layout.h"

namespace unstick {

// Every tensor, whole and as served.
Layout WholeModel(const Manifest& manifest);

// The manifest position of each slice. The error lists what does not match.
absl::StatusOr<std::vector<size_t>> MatchSlices(const Manifest& manifest,
                                                const Layout& wanted);

}  // namespace unstick

#endif  // UNSTICK_MODEL_SELECTION_H_
