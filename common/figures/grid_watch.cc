#include "figures/grid_watch.h"

#include <algorithm>
#include <cmath>

namespace unstick {
namespace {

// One small weight speaks for few large ones, so an outlier proves nothing.
constexpr double kMostForOneWitness = 4;
constexpr double kLeastExpected = 32;
constexpr double kMostObserved = 0.1;  // Of those expected.

float BinadeStart(int binade) {
  return std::ldexp(1.0F, kLowestBinade + binade);
}

}  // namespace

bool GridWatch::Add(std::span<const float> then, std::span<const float> now) {
  if (std::ranges::equal(then, now)) return false;
  // How many lie below each binade. Zeros may be new rows of a frozen table.
  std::array<double, kBinades + 1> below = {};
  for (const float weight : then) {
    if (weight != 0) ++below[BinadeOf(weight) + 1];
  }
  for (int i = 1; i <= kBinades; ++i) below[i] += below[i - 1];

  sampled_ += then.size();
  for (size_t i = 0; i < then.size(); ++i) {
    if (now[i] == then[i]) continue;
    ++moved_;
    if (then[i] == 0) continue;
    const int own = BinadeOf(then[i]);
    for (int from = 0; from <= own; ++from) ++observed_[from];
    // The first binade whose step is no smaller than this drift.
    int beyond = own + 1;
    const double drift = std::abs(double{now[i]} - then[i]);
    while (beyond < kBinades && Bf16StepAt(BinadeStart(beyond)) < drift)
      ++beyond;
    for (int from = own + 1; from < beyond; ++from) {
      expected_[from] += std::min(kMostForOneWitness,
                                  (below[beyond] - below[from]) / below[from]);
    }
  }
  return true;
}

double GridWatch::StillFrom() const {
  for (int from = 0; from < kBinades; ++from) {
    if (expected_[from] >= kLeastExpected &&
        static_cast<double>(observed_[from]) <
            kMostObserved * expected_[from]) {
      return BinadeStart(from);
    }
  }
  return 0;
}

}  // namespace unstick
