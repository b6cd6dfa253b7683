#include "kernels/core/rounding.h"

#include <xxhash.h>

#include <algorithm>
#include <iterator>

namespace unstick {

std::string_view ModeName(Mode mode) {
  switch (mode) {
    case Mode::kStochastic:
      return "stochastic";
    case Mode::kHeld:
      return "held";
    case Mode::kNearest:
      return "nearest";
    case Mode::kFp16:
      return "fp16";
  }
  return "unknown";
}

std::optional<Mode> ModeFromName(std::string_view name) {
  for (Mode mode :
       {Mode::kStochastic, Mode::kHeld, Mode::kNearest, Mode::kFp16}) {
    if (ModeName(mode) == name) return mode;
  }
  return std::nullopt;
}

Draw DrawForStep(const Rounding& rounding, uint64_t step) {
  const bool redraws = rounding.mode == Mode::kStochastic;
  const bool fp16 = rounding.mode == Mode::kFp16;
  return {.nearest = fp16 || rounding.mode == Mode::kNearest,
          .tick = redraws ? step / rounding.redraw_every : 0,
          .fp16 = fp16};
}

std::string WithoutWrappers(std::string_view name) {
  constexpr std::string_view kWrappers[] = {"module.", "_orig_mod.",
                                            "_fsdp_wrapped_module.",
                                            "_checkpoint_wrapped_module."};
  std::string result;
  for (size_t dot = name.find('.'); dot != std::string_view::npos;
       dot = name.find('.')) {
    const std::string_view part = name.substr(0, dot + 1);
    if (std::count(std::begin(kWrappers), std::end(kWrappers), part) == 0) {
      result += part;
    }
    name.remove_prefix(part.size());
  }
  return result += name;
}

uint64_t TensorKey(std::string_view canonical_name, uint64_t seed) {
  return XXH64(canonical_name.data(), canonical_name.size(), seed);
}

}  // namespace unstick
