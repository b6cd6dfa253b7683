// The figures of a model by layer, and of its worst tensors.
#ifndef UNSTICK_FIGURES_PARTS_H_
#define UNSTICK_FIGURES_PARTS_H_

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "figures/sticking.h"

namespace unstick {

struct NamedSums {
  std::string name;
  TensorSums sums;
};

// A name up to its first part that is a number, or else less its last part:
// "model.layers.3", "model.norm".
std::string LayerOf(std::string_view tensor);

// By name, with numbers in their numeric order.
bool NameBefore(std::string_view a, std::string_view b);

// Sorted by NameBefore.
std::vector<v1::Part> ByLayer(std::span<const NamedSums> tensors);

// Sorts the least of the update delivered, beyond doubt, to the front, and then
// the most stuck. Those that have not moved come last. It keeps `count` of
// them, or all if that is 0.
void KeepWorst(std::vector<v1::Part>& parts, size_t count);
std::vector<v1::Part> WorstTensors(std::span<const NamedSums> tensors,
                                   size_t count);

}  // namespace unstick

#endif  // UNSTICK_FIGURES_PARTS_H_
