// Whether updates reach the served weights. Weights add up to sums, sums merge,
// and ratios are taken last.
#ifndef UNSTICK_FIGURES_STICKING_H_
#define UNSTICK_FIGURES_STICKING_H_

#include <array>
#include <cstdint>
#include <optional>

#include "unstick/v1/stats.pb.h"

namespace unstick {

// One weight at one version.
struct WeightAt {
  float master = 0;
  float served = 0;
};

// How the served values of the base and of now came about, which decides how
// much of `update_delivered` is chance.
enum class Noise : uint8_t {
  kFreshDraws,  // Two independent draws.
  kOneGrid,     // The same draw or none, onto the grid.
  kFp16Grid,
};

inline constexpr int kLowestBinade = -24;
inline constexpr int kBinades = 32;
inline constexpr int kSmallestUpdate = -16;
inline constexpr int kUpdateSizes = 21;

// Whether chance alone could make `update_delivered` read as half or as all,
// given its standard error.
inline bool IsNoise(double standard_error) { return standard_error > 0.25; }

// The distance between the two bf16 values around a weight.
double Bf16StepAt(float weight);
// The nearest bf16, by the rounding contract.
float NearestBf16(float weight);
// From 0 to kBinades - 1.
int BinadeOf(float weight);

// The values that a tensor's figures are measured against: those of fp8 if it
// has an exponent, and otherwise those of bf16.
struct Grid {
  std::optional<int> exponent = {};

  double StepAt(float weight) const;
  float Nearest(float weight) const;
};

// Plain sums over the sampled weights of one tensor.
struct TensorSums {
  struct Moves {
    uint32_t seen = 0;
    uint32_t moved = 0;
    uint32_t stuck = 0;
    uint32_t stuck_nearest = 0;
  };

  // `previous` is null if that version is not at hand.
  void Add(WeightAt base, const WeightAt* previous, WeightAt now, Noise noise,
           Grid grid = {});

  // Exact, and the caller's to set.
  uint64_t weights = 0;
  uint64_t every = 1;  // Each sampled weight stands for this many.
  uint64_t on_grid = 0;
  uint64_t saturated = 0;
  std::optional<uint64_t> changed;

  Moves last;
  std::array<Moves, kBinades> since_base = {};
  std::array<uint32_t, kUpdateSizes> update_size = {};
  double update = 0;             // Of dw * dw.
  double delivered = 0;          // Of dq * dw.
  double delivered_nearest = 0;  // Of dn * dw.
  double variance = 0;           // Of dq * dw, for an unbiased rounding.
  double variance_nearest = 0;
  std::array<double, 3> error = {};  // Of q - w to the powers 1, 2 and 4.
};

// Any number of tensors, each weighted by how sparsely it was sampled.
class StickingTotal {
 public:
  void Add(const TensorSums& tensor);
  v1::Sticking Figures() const;

 private:
  // A sum over the sample, as an estimate of the sum over all weights.
  struct Sum {
    double estimate = 0;
    double spread = 0;  // What its variance is made from.

    void Add(double sum, double every) {
      estimate += every * sum;
      spread += every * (every - 1) * sum;
    }
  };
  struct Moves {
    Sum seen, moved, stuck, stuck_nearest;

    void Add(const TensorSums::Moves& moves, double every);
  };

  void SetDelivered(v1::Sticking& figures) const;
  void SetRoundingError(v1::Sticking& figures) const;
  void SetHistograms(v1::Sticking& figures) const;

  uint64_t weights_ = 0;
  uint64_t sampled_ = 0;
  uint64_t on_grid_ = 0;
  uint64_t saturated_ = 0;
  std::optional<uint64_t> changed_ = 0;

  Moves last_;
  Moves since_base_;
  std::array<Moves, kBinades> binades_ = {};
  std::array<double, kUpdateSizes> update_size_ = {};
  double update_ = 0;
  double delivered_ = 0;
  double delivered_nearest_ = 0;
  double variance_ = 0;
  double variance_nearest_ = 0;
  std::array<Sum, 3> error_ = {};
};

}  // namespace unstick

#endif  // UNSTICK_FIGURES_STICKING_H_
