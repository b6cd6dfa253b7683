// Takes the place of the CUDA back end where there is no toolkit to build it.
#include "gpu/gpu.h"

namespace unstick::gpu {

absl::StatusOr<int> CountCards() {
  return Refused("this Unstick was built without the CUDA toolkit");
}

absl::StatusOr<Card> CardOf(int /*ordinal*/) { return CountCards().status(); }

absl::StatusOr<int> OrdinalOfPointer(const void* /*pointer*/) {
  return CountCards();
}

absl::StatusOr<int> DriverVersion() { return CountCards(); }
int BuildVersion() { return 0; }

std::vector<int> PinnedFor(std::span<const void* const> pointers) {
  return std::vector<int>(pointers.size(), kHost);
}

absl::StatusOr<uint64_t> FreeMemory(Gpu& /*gpu*/, double /*timeout*/) {
  return CountCards().status();
}

absl::Status DropStacks(Gpu& /*gpu*/, double /*timeout*/) {
  return CountCards().status();
}

absl::Status DriverCopy(Gpu& /*gpu*/, const CopyJob& /*row*/,
                        double /*timeout*/) {
  return CountCards().status();
}

absl::StatusOr<bool> CanReadPeer(int /*ordinal*/, int /*peer*/) {
  return CountCards().status();
}

absl::StatusOr<Gpu*> Gpu::Get(int /*ordinal*/) { return CountCards().status(); }

}  // namespace unstick::gpu
