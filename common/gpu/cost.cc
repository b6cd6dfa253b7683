#include "gpu/cost.h"

#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include <absl/strings/str_join.h>

#include "base/text.h"

namespace unstick::gpu {

absl::Status CheckFits(const Demand& demand, uint64_t free) {
  if (demand.versions + demand.ring <= free) return absl::OkStatus();
  constexpr uint64_t kMebibyte = 1 << 20;
  constexpr uint64_t kLeastRing = 8 * kMebibyte;
  const std::string problem = fmt::format(
      "the sidecar needs {} of its GPU for versions and {} for the publisher's "
      "ring, but only {} is free",
      FormatBytes(demand.versions), FormatBytes(demand.ring),
      FormatBytes(free));
  const uint64_t least_ring = std::min(demand.ring, kLeastRing);
  if (least_ring > free) {
    return Exhausted(
        "{}: free some of it, or run the sidecars with --device cpu", problem);
  }
  std::vector<std::string> flags;
  std::vector<std::string> variables;
  if (demand.versions + least_ring > free) {
    flags.emplace_back("--hold host");
    variables.emplace_back("UNSTICK_HOLD=host");
  } else {
    free -= demand.versions;
  }
  if (demand.ring > free) {
    const uint64_t size = std::bit_floor(free) / kMebibyte;
    flags.push_back(fmt::format("--chunk-size {}MiB", size));
    variables.push_back(fmt::format("UNSTICK_CHUNK_SIZE={}MiB", size));
  }
  return Exhausted(
      "{}: start the sidecars with {}, or set {} for those that attach starts",
      problem, absl::StrJoin(flags, " "), absl::StrJoin(variables, " "));
}

}  // namespace unstick::gpu
