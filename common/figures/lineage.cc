#include "figures/lineage.h"

#include <cmath>

namespace unstick {
namespace {

constexpr double kSlack = 4;
// Half of the signs differ between models that have nothing in common.
constexpr double kMostFlipped = 0.25;

bool AreAlike(std::span<const float> a, std::span<const float> b) {
  double flipped = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    flipped += double{a[i]} * b[i] < 0 ? 1 : 0;
  }
  return flipped <= kMostFlipped * static_cast<double>(a.size());
}

}  // namespace

double DistanceBetween(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const double apart = double{a[i]} - b[i];
    sum += apart * apart;
  }
  return std::sqrt(sum);
}

bool Continues(MastersAt base, Reach last, MastersAt now) {
  const double distance = DistanceBetween(base.masters, now.masters);
  // To start over is another training, also from the same masters.
  if (now.step <= base.step) return distance == 0 && last.step <= base.step;
  // With no pace to go by, any distance is believable.
  if (last.step <= base.step || last.distance == 0) {
    return AreAlike(base.masters, now.masters);
  }
  // A distance grows at least as the root of the steps, as in a random walk,
  // and at most as their square, as in a warm-up.
  const double steps = static_cast<double>(now.step - base.step) /
                       static_cast<double>(last.step - base.step);
  const double most = steps < 1 ? std::sqrt(steps) : steps * steps;
  return distance <= kSlack * most * last.distance;
}

}  // namespace unstick
