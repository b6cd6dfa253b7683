#include "figures/sample.h"

#include <algorithm>

namespace unstick {
namespace {

// Costs under 1% of the masters' memory, and little time.
constexpr uint64_t kUsualEvery = 4096;
constexpr uint64_t kSmallestUsualSample = 1 << 13;
constexpr uint64_t kLargestUsualSample = 1 << 18;

}  // namespace

bool HasFigures(const Tensor& tensor) {
  return (tensor.rounded || tensor.dtype == Dtype::kBfloat16) &&
         ElementCount(tensor.shape) > 0;
}

uint64_t SampleEvery(const Manifest& manifest, std::optional<uint64_t> asked) {
  if (asked == 0) return 0;
  uint64_t weights = 0;
  bool only_columns = true;
  // An fp8 step is 16 times as long, and so is the variance of the figures.
  uint64_t denser = 1;
  for (const Tensor& tensor : manifest.tensors()) {
    if (HasFigures(tensor)) weights += ElementCount(tensor.shape);
    if (tensor.is_fp8()) denser = 16;
    only_columns &= tensor.shape.size() == 2 && tensor.shape[1] == 1;
  }
  if (asked) return std::max(*asked, CeilDiv(weights, kLargestSample));
  // That is how `observe` publishes what is a sample already.
  if (only_columns && weights <= 2 * kLargestUsualSample) return 1;
  return std::max(std::clamp<uint64_t>(weights / kSmallestUsualSample / denser,
                                       1, kUsualEvery / denser),
                  CeilDiv(weights, kLargestUsualSample));
}

std::vector<uint64_t> SampleEveryOfTensors(const Manifest& manifest,
                                           uint64_t every) {
  const std::vector<Tensor>& tensors = manifest.tensors();
  // So that a small head on a frozen base is seen to move.
  const uint64_t fewest = std::clamp<uint64_t>(
      kLargestUsualSample / std::max<size_t>(tensors.size(), 1), 2, 64);
  std::vector<uint64_t> result(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (every == 0 || !HasFigures(tensors[i])) continue;
    result[i] =
        std::clamp<uint64_t>(ElementCount(tensors[i].shape) / fewest, 1, every);
  }
  return result;
}

TensorSample::TensorSample(std::string_view name, uint64_t elements,
                           uint64_t every)
    : key_(TensorKey(name, /*seed=*/0)), every_(every) {
  if (every == 0) return;
  size_ = elements / every;
  if (IndexOf(size_) < elements) ++size_;
}

std::vector<TensorSample> SamplesOf(const Manifest& manifest, uint64_t every) {
  const std::vector<uint64_t> each = SampleEveryOfTensors(manifest, every);
  std::vector<TensorSample> samples;
  samples.reserve(each.size());
  for (const Tensor& tensor : manifest.tensors()) {
    samples.emplace_back(tensor.name, ElementCount(tensor.shape),
                         each[samples.size()]);
  }
  return samples;
}

}  // namespace unstick
