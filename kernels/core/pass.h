// The fused pass: what every back end is given, and what it must report.
#ifndef UNSTICK_KERNELS_CORE_PASS_H_
#define UNSTICK_KERNELS_CORE_PASS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/digest.h"
#include "kernels/core/dtype.h"
#include "kernels/core/fp8.h"
#include "kernels/core/portable.h"
#include "kernels/core/region.h"
#include "kernels/core/rounding.h"

namespace unstick {

// One strip of one tensor. Each pointer addresses the strip's first element,
// at any alignment, and each stride counts elements from row to row.
struct PassJob {
  Strip strip = {};
  Dtype dtype = Dtype::kFloat32;  // Of the source.
  bool rounded = false;           // From fp32; otherwise a plain copy.
  uint64_t key = 0;               // TensorKey(), if rounded.

  const std::byte* source = nullptr;
  uint64_t source_stride = 0;

  std::byte* served = nullptr;  // Null: digest and count, but store nothing.
  // What `changed` is counted against, if anything. It is laid out like
  // `served`, and must not overlap it.
  const std::byte* previous = nullptr;
  uint64_t served_stride = 0;

  bool fp8 = false;  // It is rounded to e4m3 with `exponent`, not to 16 bits.
  int16_t exponent = 0;  // As a byte, CUDA 12.8 copies it through the stack.
};

inline constexpr uint64_t kNoIndex = ~uint64_t{0};

// What a pass found. Tallies of disjoint parts merge in any order.
struct Tally {
  Digest digest;         // Of the served bits.
  uint64_t changed = 0;  // These three count rounded elements only.
  uint64_t on_grid = 0;
  uint64_t saturated = 0;
  // NaNs, and infinities among rounded results. An overflow of fp16 counts both
  // here and as saturated.
  uint64_t non_finite = 0;
  uint64_t first_non_finite = kNoIndex;

  UNSTICK_HD constexpr void Merge(const Tally& other) {
    digest.Add(other.digest.value());
    changed += other.changed;
    on_grid += other.on_grid;
    saturated += other.saturated;
    NoteNonFinite(other.first_non_finite, other.non_finite);
  }
  UNSTICK_HD constexpr void NoteNonFinite(uint64_t index, uint64_t count = 1) {
    non_finite += count;
    if (index < first_non_finite) first_non_finite = index;
  }
  bool operator==(const Tally&) const = default;
};

UNSTICK_HD constexpr uint64_t ServedSize(const PassJob& job) {
  return job.rounded ? (job.fp8 ? 1 : 2) : SizeOf(job.dtype);
}

// A job for each strip, like `first`, whose pointers all address packed
// elements.
std::vector<PassJob> PackedJobs(PassJob first, std::span<const Strip> strips);

// Consecutive elements of a job, in one row.
struct Run {
  uint64_t first;  // Index in the tensor.
  uint64_t length;
  const std::byte* source;
  std::byte* served;
  const std::byte* previous;
};

UNSTICK_HD Run RunOf(const PassJob& job, uint64_t row, uint64_t column,
                     uint64_t length) {
  const uint64_t from = (row * job.source_stride + column) * SizeOf(job.dtype);
  const uint64_t to = (row * job.served_stride + column) * ServedSize(job);
  return {job.strip.first + row * job.strip.stride + column, length,
          job.source + from, job.served != nullptr ? job.served + to : nullptr,
          job.previous != nullptr ? job.previous + to : nullptr};
}

// Stores and counts the result for element `i` of a run.
template <typename Bits>
UNSTICK_HD Bits StoreRounded(const Run& run, uint64_t i, Rounded result,
                             Tally& tally) {
  const auto bits = static_cast<Bits>(result.bits);
  tally.on_grid += result.on_grid ? 1 : 0;
  tally.saturated += result.saturated ? 1 : 0;
  if (result.non_finite) tally.NoteNonFinite(run.first + i);
  if (run.previous != nullptr &&
      LoadUnaligned<Bits>(run.previous + sizeof(Bits) * i) != bits) {
    ++tally.changed;
  }
  if (run.served != nullptr) {
    StoreUnaligned(bits, run.served + sizeof(Bits) * i);
  }
  return bits;
}

// Rounds element `i` of a run to 16 bits, and stores and counts it. The digest
// is the caller's.
UNSTICK_HD uint16_t RoundElement(const Run& run, uint64_t i, Draw draw,
                                 uint32_t dither, Tally& tally) {
  const auto bits = LoadUnaligned<uint32_t>(run.source + 4 * i);
  return StoreRounded<uint16_t>(run, i, RoundWithDraw(bits, draw, dither),
                                tally);
}

// The same to the type that the run's job asks for.
UNSTICK_HD uint16_t RoundElement(const PassJob& job, const Run& run, uint64_t i,
                                 Draw draw, uint32_t dither, Tally& tally) {
  if (!job.fp8) return RoundElement(run, i, draw, dither, tally);
  const auto bits = LoadUnaligned<uint32_t>(run.source + 4 * i);
  return StoreRounded<uint8_t>(
      run, i, RoundBitsToFp8(bits, job.exponent, draw, dither), tally);
}

// The same for an element that travels byte for byte.
template <typename Bits>
UNSTICK_HD Bits KeepElementAs(const Run& run, uint64_t i, Dtype dtype,
                              Tally& tally) {
  const auto bits = LoadUnaligned<Bits>(run.source + sizeof(Bits) * i);
  if (IsNan(dtype, bits)) tally.NoteNonFinite(run.first + i);
  if (run.served != nullptr) {
    StoreUnaligned(bits, run.served + sizeof(Bits) * i);
  }
  return bits;
}

UNSTICK_HD uint64_t KeepElement(const Run& run, uint64_t i, Dtype dtype,
                                Tally& tally) {
  switch (SizeOf(dtype)) {
    case 8:
      return KeepElementAs<uint64_t>(run, i, dtype, tally);
    case 4:
      return KeepElementAs<uint32_t>(run, i, dtype, tally);
    case 2:
      return KeepElementAs<uint16_t>(run, i, dtype, tally);
    default:
      return KeepElementAs<uint8_t>(run, i, dtype, tally);
  }
}

}  // namespace unstick

#endif  // UNSTICK_KERNELS_CORE_PASS_H_
