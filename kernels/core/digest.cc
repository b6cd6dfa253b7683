#include "kernels/core/digest.h"

#include <cinttypes>
#include <cstdio>

namespace unstick {

std::string ToHex(const Digest& digest) {
  char text[33];
  std::snprintf(text, sizeof(text), "%016" PRIx64 "%016" PRIx64, digest.high,
                digest.low);
  return text;
}

}  // namespace unstick
