#include "kernels/core/self_check.h"

#include <array>
#include <cstring>
#include <utility>

#include "kernels/core/reference.h"

namespace unstick {
namespace {

constexpr uint64_t kFirst = (uint64_t{1} << 35) - 1003;

// Of the masters, the previous version, and the two results. There whole Philox
// blocks are aligned, as in a sidecar's buffers.
std::array<uint64_t, 4> OffsetsFor(uint64_t count) {
  constexpr uint64_t kSkip = kFirst % 8;
  const uint64_t quarter = SelfCheckBytes(count) / 4;
  return {4 * kSkip, quarter + 2 * kSkip, 2 * quarter + 2 * kSkip,
          3 * quarter + 2 * kSkip};
}

PassJob SampleJob(std::byte* memory, uint64_t count, uint64_t served) {
  return {.strip = {kFirst, count},
          .rounded = true,
          .key = TensorKey("self-check", 1),
          .source = memory + OffsetsFor(count)[0],
          .served = memory + served,
          .previous = memory + OffsetsFor(count)[1]};
}

}  // namespace

bool AgreesWithReference(std::byte* host, std::byte* device, uint64_t count,
                         const SamplePass& pass) {
  const auto [masters, previous, expected_at, actual_at] = OffsetsFor(count);
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t bits =
        LaneWeight(i) & (i % 5 == 0 ? 0xBFFF0000 : 0xBFFFFFFF);
    StoreUnaligned(i + 1 < count ? bits : kFp32Infinity,
                   host + masters + 4 * i);
    StoreUnaligned<uint16_t>(bits >> 16, host + previous + 2 * i);
  }
  const auto agrees = [&](Draw draw, bool rounded, bool fp8) {
    const auto job = [&](std::byte* memory, uint64_t served) {
      PassJob sample = SampleJob(memory, count, served);
      if (fp8) {  // Bytes are aligned at half the distance.
        sample.served -= kFirst % 8;
        sample.previous -= kFirst % 8;
      }
      sample.fp8 = fp8;
      sample.exponent = -7;
      if (rounded) return sample;
      sample.source = std::exchange(sample.previous, nullptr);
      sample.dtype = fp8 ? Dtype::kUint8 : Dtype::kBfloat16;
      sample.rounded = false;
      return sample;
    };
    const PassJob reference = job(host, expected_at);
    const Tally expected = ReferencePass(reference, draw);
    return pass(job(device, actual_at), draw) == expected &&
           std::memcmp(reference.served, job(host, actual_at).served,
                       ServedSize(reference) * count) == 0;
  };
  for (const bool fp8 : {false, true}) {
    for (Mode mode : {Mode::kStochastic, Mode::kNearest, Mode::kFp16}) {
      if (fp8 && mode == Mode::kFp16) continue;
      const Draw draw = DrawForStep({.mode = mode}, 0x100000007);
      if (!agrees(draw, /*rounded=*/true, fp8)) return false;
    }
    if (!agrees({}, /*rounded=*/false, fp8)) return false;
  }
  return true;
}

}  // namespace unstick
