// The kernels' speed beside the driver's copy, on the host's clock.
#include <algorithm>
#include <array>
#include <functional>

#include "base/text.h"
#include "base/wait.h"
#include "clients/cli/gpu_doctor/checks.h"

namespace unstick::cli {
namespace {

// Masters, the previous version and the next.
constexpr uint64_t kBytesOfWeight = 8;

// The best of a few, since other processes can only make it longer.
absl::StatusOr<double> BestSeconds(const std::function<absl::Status()>& work) {
  double best = kCheckSeconds;
  for (int round = 0; round < 5; ++round) {
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(work());
    best = std::min(best, SecondsSince(start));
  }
  return best;
}

// Random bits would be NaNs now and then, which take another path.
absl::Status FillWithWeights(gpu::Gpu& gpu, std::byte* masters,
                             uint64_t weights) {
  std::vector<uint32_t> some(1 << 16);
  for (uint32_t i = 0; i < some.size(); ++i)
    some[i] = (LaneWeight(i) & 0x807FFFFF) | 0x3C000000;
  const std::span bytes = std::as_bytes(std::span(some));
  const CopyJob first = {bytes.data(), masters, bytes.size()};
  RETURN_IF_ERROR(gpu.Copy({&first, 1}, gpu::Direction::kToGpu, kCheckSeconds));
  for (uint64_t done = bytes.size(); done < 4 * weights; done *= 2)
    RETURN_IF_ERROR(
        gpu::DriverCopy(gpu, {masters, masters + done, done}, kCheckSeconds));
  return absl::OkStatus();
}

// Bytes read and written in a second: by the copy, the fused pass, packing and
// a digest.
using Rates = std::array<double, 4>;

absl::StatusOr<Rates> Measure(gpu::Gpu& gpu, uint64_t weights) {
  ASSIGN_OR_RETURN(const auto memory, gpu.Allocate(kBytesOfWeight * weights));
  std::byte* masters = memory->data();
  std::byte* served = masters + 4 * weights;
  RETURN_IF_ERROR(FillWithWeights(gpu, masters, weights));
  const auto pass = [&](const PassJob& job) {
    return BestSeconds([&] {
      return gpu.RunPass({&job, 1}, {}, kCheckSeconds).status();
    });
  };
  const CopyJob copy = {masters, served, 4 * weights};
  ASSIGN_OR_RETURN(const double copying, BestSeconds([&] {
                     return gpu::DriverCopy(gpu, copy, kCheckSeconds);
                   }));
  ASSIGN_OR_RETURN(const double rounding,
                   pass({.strip = {0, weights},
                         .rounded = true,
                         .source = masters,
                         .served = served,
                         .previous = served + 2 * weights}));
  ASSIGN_OR_RETURN(const double packing, pass({.strip = {0, 2 * weights},
                                               .dtype = Dtype::kUint16,
                                               .source = masters,
                                               .served = served}));
  ASSIGN_OR_RETURN(const double digesting, pass({.strip = {0, 4 * weights},
                                                 .dtype = Dtype::kUint16,
                                                 .source = masters}));
  const auto bytes = static_cast<double>(kBytesOfWeight * weights);
  return Rates{bytes / copying, bytes / rounding, bytes / packing,
               bytes / digesting};
}

}  // namespace

Finding CheckBandwidth(gpu::Gpu& gpu) {
  // It grows until a launch no longer counts, and leaves others most of the
  // memory.
  constexpr double kLongEnough = 1e-3;
  const uint64_t room =
      gpu::FreeMemory(gpu, kCheckSeconds).value_or(0) / 4 / kBytesOfWeight;
  uint64_t weights = 1 << 19;
  absl::StatusOr<Rates> rates = Measure(gpu, weights);
  while (rates.ok() && 4 * weights <= room &&
         static_cast<double>(kBytesOfWeight * weights) / (*rates)[1] <
             kLongEnough)
    rates = Measure(gpu, weights *= 4);
  if (!rates.ok())
    return Failed("bandwidth", rates.status(),
                  "free some of the GPU's memory, and try again");
  const auto [copy, fused, pack, digest] = *rates;
  Finding finding = {
      "bandwidth", Finding::Verdict::kOk,
      fmt::format("a copy of {} moves {:.0f} GB/s. Rounding moves {:.2f} of "
                  "that, packing {:.2f} and a digest {:.2f}",
                  FormatBytes(4 * weights), copy / 1e9, fused / copy,
                  pack / copy, digest / copy)};
  if (fused < copy / 2) {
    finding.verdict = Finding::Verdict::kNote;
    finding.fix =
        "rounding should be near the copy. If nothing else was using the GPU, "
        "report this with --json";
  }
  finding.figures = {{"weights", weights},
                     {"copy_bytes_per_second", copy},
                     {"round_bytes_per_second", fused},
                     {"pack_bytes_per_second", pack},
                     {"digest_bytes_per_second", digest}};
  return finding;
}

}  // namespace unstick::cli
