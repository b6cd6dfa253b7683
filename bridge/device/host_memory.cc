#include "bridge/device/host_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "base/file.h"
#include "base/text.h"

namespace unstick {
namespace {

class MemfdBuffer final : public SharedBuffer {
 public:
  MemfdBuffer(Descriptor fd, Mapping mapping)
      : fd_(std::move(fd)), mapping_(std::move(mapping)) {}
  // An idle client may keep it mapped. Sealed pages refuse this.
  ~MemfdBuffer() override {
    if (fd_.valid()) madvise(data(), size(), MADV_REMOVE);
  }

  std::byte* data() const override { return mapping_.bytes().data(); }
  std::byte* host_data() const override { return data(); }
  uint64_t size() const override { return mapping_.bytes().size(); }
  int fd() const override { return fd_.get(); }

 private:
  Descriptor fd_;
  Mapping mapping_;
};

// The limit files of this process's control group and those above it.
std::vector<std::filesystem::path> MemoryLimitFiles() {
  const std::filesystem::path root = "/sys/fs/cgroup";
  std::vector<std::filesystem::path> files = {
      root / "memory.max", root / "memory/memory.limit_in_bytes"};
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const size_t start = line.find(":/");
    if (start == std::string::npos) continue;
    for (std::filesystem::path group = line.substr(start + 2); !group.empty();
         group = group.parent_path()) {
      files.push_back(root / group / "memory.max");
      files.push_back(root / "memory" / group / "memory.limit_in_bytes");
    }
  }
  return files;
}

}  // namespace

absl::StatusOr<std::unique_ptr<SharedBuffer>> AllocateOnHost(
    uint64_t size, ClientAccess access) {
  size = std::max<uint64_t>(size, 1);
  const std::string what = FormatBytes(size) + " of shared memory";
  Descriptor fd(memfd_create("unstick", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // Claiming the pages now turns a shortage into an error, not a SIGBUS.
  if (!fd.valid() || TEMP_FAILURE_RETRY(fallocate(
                         fd.get(), 0, 0, static_cast<off_t>(size))) != 0) {
    return SystemError("cannot allocate", what);
  }
  ASSIGN_OR_RETURN(Mapping mapping,
                   Mapping::Create(fd.get(), size, /*writable=*/true));
  int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
  // Our own mapping came first, so it stays writable.
  if (access == ClientAccess::kReadOnly) seals |= F_SEAL_FUTURE_WRITE;
  if (fcntl(fd.get(), F_ADD_SEALS, seals) != 0) {
    return SystemError("Linux 5.1 or later is needed: cannot seal", what);
  }
  return std::make_unique<MemfdBuffer>(std::move(fd), std::move(mapping));
}

absl::StatusOr<std::unique_ptr<SharedBuffer>> ImportOnHost(int fd,
                                                           uint64_t size) {
  ASSIGN_OR_RETURN(Mapping mapping,
                   Mapping::Create(fd, size, /*writable=*/false));
  return std::make_unique<MemfdBuffer>(Descriptor(), std::move(mapping));
}

uint64_t HostCapacity() {
  uint64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  for (const std::filesystem::path& file : MemoryLimitFiles()) {
    uint64_t limit = 0;
    if (std::ifstream(file) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace unstick
