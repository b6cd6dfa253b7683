#include "kernels/core/self_check.h"

#include <cstring>

#include "kernels/core/reference.h"

namespace unstick {
namespace {

constexpr uint64_t kCount = 3 * kDigestBlock;
constexpr uint64_t kFirst = (uint64_t{1} << 35) - 1003;

// Offsets at which whole Philox blocks are aligned, as in a sidecar's buffers.
constexpr uint64_t kSkip = kFirst % 8;
constexpr uint64_t kMasters = 4 * kSkip;
constexpr uint64_t kPrevious = kSelfCheckBytes / 4 + 2 * kSkip;
constexpr uint64_t kExpected = kSelfCheckBytes / 2 + 2 * kSkip;
constexpr uint64_t kActual = kSelfCheckBytes / 4 * 3 + 2 * kSkip;

PassJob SampleJob(std::byte* memory, uint64_t served) {
  return {.strip = {kFirst, kCount},
          .rounded = true,
          .key = TensorKey("self-check", 1),
          .source = memory + kMasters,
          .served = memory + served,
          .previous = memory + kPrevious};
}

}  // namespace

bool AgreesWithReference(
    std::byte* host, std::byte* device,
    const std::function<std::optional<Tally>(const PassJob&, Draw)>& pass) {
  for (uint32_t i = 0; i < kCount; ++i) {
    const uint32_t bits =
        LaneWeight(i) & (i % 5 == 0 ? 0xBFFF0000 : 0xBFFFFFFF);
    StoreUnaligned(i + 1 < kCount ? bits : kFp32Infinity,
                   host + kMasters + 4 * i);
    StoreUnaligned<uint16_t>(bits >> 16, host + kPrevious + 2 * i);
  }
  for (Mode mode : {Mode::kStochastic, Mode::kNearest, Mode::kFp16}) {
    const Draw draw = DrawForStep({.mode = mode}, 0x100000007);
    const Tally expected = ReferencePass(SampleJob(host, kExpected), draw);
    if (pass(SampleJob(device, kActual), draw) != expected ||
        std::memcmp(host + kExpected, host + kActual, 2 * kCount) != 0) {
      return false;
    }
  }
  return true;
}

}  // namespace unstick
