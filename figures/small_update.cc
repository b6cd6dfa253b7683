#include "figures/small_update.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/core/rounding.h"

namespace unstick {
namespace {

constexpr uint32_t kBf16Magnitudes = 0x8000;
constexpr double kFp32StepsPerBf16Step = 65536;

double ValueOf(uint32_t bf16_bits) {
  return std::bit_cast<float>(bf16_bits << 16);
}

UpdateAtWeight UpdateAt(uint32_t bits, double update) {
  const double step =
      bits == 0 ? ValueOf(1) : ValueOf(bits) - ValueOf(bits - 1);
  const double ratio = step / 2 / update;
  // Exactly half a step is a tie, which moves only an odd value.
  const double steps = bits % 2 == 1 ? std::ceil(ratio) : std::floor(ratio) + 1;
  return {.weight = ValueOf(bits),
          .bf16_step = step,
          .too_small = ratio,
          .steps = steps,
          .probability = std::min(1.0, update / step)};
}

struct Bin {
  UpdateAtWeight at;
  uint64_t count;
};

// `bins` ascend, and hold `total` weights.
UpdateAtWeight QuantileOf(std::span<const Bin> bins, uint64_t total,
                          int percent) {
  const uint64_t rank = CeilDiv(total * percent, 100);
  uint64_t seen = 0;
  for (const Bin& bin : bins) {
    seen += bin.count;
    if (seen >= rank) return bin.at;
  }
  return bins.back().at;
}

}  // namespace

Magnitudes::Magnitudes() : counts_(kBf16Magnitudes) {}

void Magnitudes::Add(std::span<const float> weights) {
  for (float weight : weights) {
    const auto bits = std::bit_cast<uint32_t>(weight);
    ++counts_[RoundBits(bits, NearestDither(bits)).bits % kBf16Magnitudes];
  }
}

void Magnitudes::Add(const Magnitudes& other) {
  for (uint32_t bits = 0; bits < kBf16Magnitudes; ++bits) {
    counts_[bits] += other.counts_[bits];
  }
}

UpdateOutlook Magnitudes::Outlook(double update) const {
  UpdateOutlook outlook;
  outlook.zeros = counts_[0];
  std::vector<Bin> bins;
  for (uint32_t bits = 0; bits < kBf16Magnitudes; ++bits) {
    if (counts_[bits] == 0) continue;
    if (bits > kBf16Largest) {
      outlook.non_finite += counts_[bits];
    } else {
      outlook.weights += counts_[bits];
      bins.push_back({UpdateAt(bits, update), counts_[bits]});
    }
  }
  if (bins.empty()) return outlook;

  double stuck = 0;
  double stuck_fp32 = 0;
  double moved = 0;
  for (const Bin& bin : bins) {
    const auto count = static_cast<double>(bin.count);
    if (bin.at.steps > 1) stuck += count;
    if (bin.at.too_small >= kFp32StepsPerBf16Step) stuck_fp32 += count;
    moved += count * bin.at.probability;
  }
  const auto weights = static_cast<double>(outlook.weights);
  outlook.stuck = stuck / weights;
  outlook.stuck_fp32 = stuck_fp32 / weights;
  outlook.probability = moved / weights;

  // Only ties keep the steps from ascending with the magnitude.
  std::stable_sort(bins.begin(), bins.end(), [](const Bin& a, const Bin& b) {
    return a.at.steps < b.at.steps;
  });
  outlook.median = QuantileOf(bins, outlook.weights, 50);
  for (int percent : {1, 10, 25, 50, 75, 90, 99}) {
    outlook.quantiles.push_back(
        {percent, QuantileOf(bins, outlook.weights, percent)});
  }
  return outlook;
}

}  // namespace unstick
