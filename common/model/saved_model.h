// A run's tensors as its checkpoint has them, which is how files and engines
// get them.
#ifndef UNSTICK_MODEL_SAVED_MODEL_H_
#define UNSTICK_MODEL_SAVED_MODEL_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"
#include "model/definition.h"
#include "model/layout.h"

namespace unstick {

// Elements that are consecutive both in a run's tensor and in a saved one,
// before that is transposed.
struct Stretch {
  size_t saved = 0;  // A position in SavedModel::manifest().
  uint64_t in_saved = 0;
  uint64_t in_run = 0;
  uint64_t count = 0;
};

class SavedModel {
 public:
  // Refuses a layout that would lose, repeat or invent an element.
  static absl::StatusOr<SavedModel> Of(Manifest run,
                                       const CheckpointLayout& layout);

  SavedModel() = default;

  const Manifest& run() const { return run_; }
  // Every saved tensor, with its final shape.
  const Manifest& manifest() const { return manifest_; }
  // The same tensors in the same order. Their parts have canonical names.
  const std::vector<SavedTensor>& tensors() const { return tensors_; }

  // The position in the run of a part's tensor.
  size_t SourceOf(const SavedTensor::Part& part) const;

  // Where these elements of the run's tensor at `position` are saved, in order.
  std::vector<Stretch> StretchesOf(size_t position, FlatRange range) const;

 private:
  absl::Status Trace(size_t saved, uint64_t& stretches);

  Manifest run_;
  Manifest manifest_;
  std::vector<SavedTensor> tensors_;
  std::vector<std::vector<Stretch>> stretches_;  // For each of the run's.
};

// With its last two dimensions swapped, if it is transposed.
Shape FinalShape(const SavedTensor& tensor);

// Where a part's elements lie in the final tensor, counted in elements.
struct PartPlace {
  uint64_t start = 0;
  Shape strides = {};  // For each dimension of the part's source.
};
PartPlace PlaceOf(const SavedTensor& tensor, const SavedTensor::Part& part);

// A run's names have no wrappers. This gives back each `module.` that is inside
// a name, where it is the model's own.
CheckpointLayout LayoutOfInnerModules(const Layout& checkpoint);

}  // namespace unstick

#endif  // UNSTICK_MODEL_SAVED_MODEL_H_
