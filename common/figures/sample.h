// Which masters the figures are estimated from: one in each run of `every`
// indices, chosen by the tensor's name alone. docs/statistics.md has the rule.
#ifndef UNSTICK_FIGURES_SAMPLE_H_
#define UNSTICK_FIGURES_SAMPLE_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "kernels/core/region.h"
#include "model/definition.h"

namespace unstick {

// Rounded tensors, and those that are published in bf16.
bool HasFigures(const Tensor& tensor);

inline constexpr uint64_t kLargestSample = uint64_t{1} << 29;

// One weight in how many is sampled: as asked, if that keeps the sample within
// kLargestSample, or else by the model's size. 0 is none.
uint64_t SampleEvery(const Manifest& manifest, std::optional<uint64_t> asked);

// The same for each tensor, where small ones get more. 0 is none.
std::vector<uint64_t> SampleEveryOfTensors(const Manifest& manifest,
                                           uint64_t every);

class TensorSample {
 public:
  TensorSample(std::string_view name, uint64_t elements, uint64_t every);

  uint64_t every() const { return every_; }
  uint64_t size() const { return size_; }

  // The index in the tensor of the sample's element `slot`.
  uint64_t IndexOf(uint64_t slot) const {
    uint64_t bits = key_ + slot * 0x9E3779B97F4A7C15;  // SplitMix64.
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return slot * every_ + High64(bits ^ (bits >> 31));
  }

  // Calls visit(slot, position among the strip's packed elements), ascending.
  template <typename Visit>
  void ForEachIn(const Strip& strip, const Visit& visit) const {
    if (every_ == 0 || strip.count() == 0) return;
    const uint64_t span = (strip.rows - 1) * strip.stride + strip.length;
    const uint64_t last = (strip.first + span - 1) / every_;
    for (uint64_t slot = strip.first / every_; slot <= last; ++slot) {
      const uint64_t offset = IndexOf(slot) - strip.first;
      if (offset >= span) continue;  // Also if it lies before the strip.
      if (strip.rows == 1) {
        visit(slot, offset);
      } else if (offset % strip.stride < strip.length) {
        visit(slot,
              offset / strip.stride * strip.length + offset % strip.stride);
      }
    }
  }

 private:
  uint64_t High64(uint64_t bits) const {
    return static_cast<uint64_t>((Uint128{bits} * every_) >> 64);
  }

  uint64_t key_;
  uint64_t every_;
  uint64_t size_ = 0;
};

// For each tensor of the manifest.
std::vector<TensorSample> SamplesOf(const Manifest& manifest, uint64_t every);

}  // namespace unstick

#endif  // UNSTICK_FIGURES_SAMPLE_H_
