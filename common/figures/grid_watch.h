// Tells masters that are really bf16 from bf16 weights whose optimizer rounds
// stochastically or keeps Kahan sums. All of them stay on the grid.
//
// An update does not depend on its weight's size, so the drift of a tensor's
// small weights shows how far its large ones were meant to go. If that is more
// than their bf16 step, a sound optimizer has moved most of them.
#ifndef UNSTICK_FIGURES_GRID_WATCH_H_
#define UNSTICK_FIGURES_GRID_WATCH_H_

#include <array>
#include <cstdint>
#include <span>

#include "figures/sticking.h"

namespace unstick {

class GridWatch {
 public:
  // One tensor's sampled weights, all bf16 values, earlier and now. Returns
  // false, and leaves the tensor out, if none has moved.
  bool Add(std::span<const float> then, std::span<const float> now);

  uint64_t sampled() const { return sampled_; }
  uint64_t moved() const { return moved_; }

  // The least magnitude from which weights stand still beyond doubt, or 0.
  double StillFrom() const;

 private:
  uint64_t sampled_ = 0;
  uint64_t moved_ = 0;
  // From each binade up: how many weights should have moved, and have.
  std::array<double, kBinades> expected_ = {};
  std::array<uint64_t, kBinades> observed_ = {};
};

}  // namespace unstick

#endif  // UNSTICK_FIGURES_GRID_WATCH_H_
