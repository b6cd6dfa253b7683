#include "bridge/device/device.h"

#include <fcntl.h>

namespace unstick {

absl::StatusOr<Descriptor> DescriptorOf(const SharedBuffer& buffer,
                                        ClientAccess access) {
  // A buffer that links write to cannot be sealed, so readers get it opened
  // anew.
  const bool reopen =
      access == ClientAccess::kReadOnly && buffer.location() == Location::kHost;
  const std::string path = fmt::format("/proc/self/fd/{}", buffer.fd());
  Descriptor copy(reopen ? open(path.c_str(), O_RDONLY | O_CLOEXEC)
                         : fcntl(buffer.fd(), F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return SystemError("cannot share", "a buffer");
  return copy;
}

absl::StatusOr<std::vector<Tally>> Device::RunPassAndGather(
    std::span<const PassJob> jobs, Draw draw, const SharedBuffer& buffer,
    uint64_t offset, std::span<uint32_t> picks) {
  absl::StatusOr<std::vector<Tally>> tallies = RunPass(jobs, draw);
  for (uint32_t& pick : picks)
    pick = Gathered(buffer.host_data() + offset, pick);
  return tallies;
}

}  // namespace unstick
