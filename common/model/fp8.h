// Which of a run's tensors are served in fp8, with which exponents, and the
// scales that go with them.
#ifndef UNSTICK_MODEL_FP8_H_
#define UNSTICK_MODEL_FP8_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "base/status.h"
#include "model/definition.h"
#include "model/layout.h"

namespace unstick {

inline constexpr uint64_t kScaleBlock = 128;
// A scale's name is that of its weight in the checkpoint, and then this.
inline constexpr char kScaleSuffix[] = "_scale_inv";

// "bf16", "fp16" or "fp8".
const char* FormatName(Format format, Mode mode);

// Among the patterns of Settings::quantize: only the tensors that
// Settings::exponents names.
inline constexpr char kNoOthers[] = "!*";

// Whether fp8 is for a tensor of the checkpoint, by those patterns. `rank`
// counts its dimensions.
bool IsQuantized(const std::string& name, size_t rank, bool tied,
                 const Patterns& quantize);

// Copies `part` of the packed elements of a shard to `to`.
using ReadShard =
    std::function<absl::Status(size_t shard, FlatRange part, std::byte* to)>;

// The least exponent that a shard of `count` fp32 masters allows. It passes
// over what is not finite, which the rounding refuses.
absl::StatusOr<int> ExponentOfShard(size_t shard, uint64_t count,
                                    const ReadShard& read);
// For Layout::exponents.
absl::StatusOr<std::vector<int>> ExponentsOfShards(const Layout& layout,
                                                   const ReadShard& read);

// With a scale for each fp8 tensor of the checkpoint.
absl::StatusOr<Manifest> WithScales(const Manifest& manifest,
                                    const CheckpointLayout& layout);

// For each tensor, its digest if it is a scale. Empty if none is.
std::vector<Digest> DigestsOfScales(const Manifest& manifest);

}  // namespace unstick

#endif  // UNSTICK_MODEL_FP8_H_
