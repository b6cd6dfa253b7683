#include "figures/small_update.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/core/fp8.h"

namespace unstick {
namespace {

constexpr uint32_t kBf16Magnitudes = 0x8000;
constexpr double kFp32StepsPerBf16Step = 65536;

double ValueOf(uint32_t bf16_bits) {
  return std::bit_cast<float>(bf16_bits << 16);
}

// `value_of` gives the magnitude that some bits stand for.
template <typename ValueOfBits>
UpdateAtWeight UpdateAt(uint32_t bits, const ValueOfBits& value_of,
                        double update) {
  const double step =
      bits == 0 ? value_of(1) : value_of(bits) - value_of(bits - 1);
  const double ratio = step / 2 / update;
  // Exactly half a step is a tie, which moves only an odd value.
  const double steps = bits % 2 == 1 ? std::ceil(ratio) : std::floor(ratio) + 1;
  return {.weight = value_of(bits),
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

// `outlook` has its counts.
UpdateOutlook Completed(UpdateOutlook outlook, std::vector<Bin> bins) {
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
      bins.push_back({UpdateAt(bits, ValueOf, update), counts_[bits]});
    }
  }
  return Completed(std::move(outlook), std::move(bins));
}

void Fp8Magnitudes::AddTensor(const Magnitudes& tensor) {
  uint32_t largest = kBf16Largest;
  while (largest > 0 && tensor.counts_[largest] == 0) --largest;
  const int exponent = std::min(ExponentFor(largest << 16), kGreatestExponent);
  for (uint32_t bits = 0; bits <= largest; ++bits) {
    const uint64_t count = tensor.counts_[bits];
    if (count == 0) continue;
    const auto nearest = static_cast<uint8_t>(
        RoundBitsToFp8(bits << 16, exponent, {.nearest = true}, 0).bits);
    counts_[{exponent, nearest}] += count;
    (Fp8ToFloat(nearest, exponent) == ValueOf(bits) ? on_grid_ : off_grid_) +=
        count;
  }
}

UpdateOutlook Fp8Magnitudes::Outlook(double update) const {
  UpdateOutlook outlook;
  std::vector<Bin> bins;
  for (const auto& [value, count] : counts_) {
    const int exponent = value.first;
    const auto value_of = [&](uint32_t bits) -> double {
      return Fp8ToFloat(bits, exponent);
    };
    outlook.weights += count;
    bins.push_back({UpdateAt(value.second, value_of, update), count});
  }
  return Completed(std::move(outlook), std::move(bins));
}

}  // namespace unstick
