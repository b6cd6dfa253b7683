// Tells masters that continue a training from those of another one.
#ifndef UNSTICK_FIGURES_LINEAGE_H_
#define UNSTICK_FIGURES_LINEAGE_H_

#include <cstdint>
#include <span>

namespace unstick {

struct MastersAt {
  uint64_t step = 0;
  std::span<const float> masters;  // A sample.
};

// The last that is known of a training.
struct Reach {
  uint64_t step = 0;
  double distance = 0;  // From its base.
};

// Euclidean. Both have the same size.
double DistanceBetween(std::span<const float> a, std::span<const float> b);

// Whether the training that went from `base` to `last` could be at `now`,
// having gone on or been resumed from an earlier checkpoint.
bool Continues(MastersAt base, Reach last, MastersAt now);

}  // namespace unstick

#endif  // UNSTICK_FIGURES_LINEAGE_H_
