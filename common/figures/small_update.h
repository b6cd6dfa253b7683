// What bf16 or fp8 does with an update of one size, such as the learning rate,
// which is about how far Adam moves a weight in a step.
#ifndef UNSTICK_FIGURES_SMALL_UPDATE_H_
#define UNSTICK_FIGURES_SMALL_UPDATE_H_

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace unstick {

// The fate of the update at one bf16 value. It goes towards zero, since from a
// power of two that way is the shorter.
struct UpdateAtWeight {
  double weight = 0;  // The magnitude.
  double bf16_step = 0;
  double too_small = 0;  // Half that step, over the update.
  // How many such updates add up to one that nearest rounding shows. Above 1, a
  // bf16 master never moves.
  double steps = 0;
  double probability = 0;  // That stochastic rounding shows a single one.
};

// The same for many weights. Shares are absent if there are none.
struct UpdateOutlook {
  struct Quantile {
    int percent = 0;  // Of the weights need no more steps than this one.
    UpdateAtWeight at;
  };

  uint64_t weights = 0;
  uint64_t zeros = 0;
  uint64_t non_finite = 0;           // Left out of everything else.
  std::optional<double> stuck;       // The share that bf16 masters cannot move.
  std::optional<double> stuck_fp32;  // The same for fp32 masters.
  std::optional<double> probability;  // The mean.
  std::optional<UpdateAtWeight> median;
  std::vector<Quantile> quantiles;
};

// How many weights have each bf16 magnitude as their nearest.
class Magnitudes {
 public:
  Magnitudes();

  void Add(std::span<const float> weights);
  void Add(const Magnitudes& other);

  // `update` is a positive, normal fp32 value.
  UpdateOutlook Outlook(double update) const;

 private:
  friend class Fp8Magnitudes;

  std::vector<uint64_t> counts_;  // By bf16 bits, less the sign.
};

// The same for the nearest fp8 magnitude. In its outlook, `bf16_step` is the
// step of fp8.
class Fp8Magnitudes {
 public:
  void AddTensor(const Magnitudes& tensor);

  // Whether nearly all weights are fp8 values.
  bool AreOnGrid() const { return on_grid_ > 9 * off_grid_; }
  UpdateOutlook Outlook(double update) const;

 private:
  std::map<std::pair<int, uint8_t>, uint64_t> counts_;  // By exponent and bits.
  uint64_t on_grid_ = 0;
  uint64_t off_grid_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_FIGURES_SMALL_UPDATE_H_
