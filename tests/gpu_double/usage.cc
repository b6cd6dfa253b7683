// Who has how much of each GPU. A process writes its share to a file that it
// keeps locked, so the share ends with it, however it dies.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <random>

#include "base/file.h"
#include "tests/gpu_double/double.h"

namespace unstick::gpu_double {
namespace {

using Shares = std::array<int64_t, kGpus>;

Shares own_shares = {};

std::filesystem::path UsageFolder() {
  const std::filesystem::path folder = Folder() + "/usage";
  std::error_code gone;
  std::filesystem::create_directory(folder, gone);
  return folder;
}

// It is locked before it has a name that others look at.
int OwnFile() {
  const std::string name =
      UsageFolder() / std::to_string(std::random_device()());
  const int fd =
      open((name + ".new").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  flock(fd, LOCK_EX);
  rename((name + ".new").c_str(), name.c_str());
  return fd;
}

}  // namespace

int64_t TotalMemory() {
  return NumberIn("GPU_DOUBLE_MEBIBYTES", 16384) * kMebibyte;
}

int64_t UsedMemory(int physical_gpu) {
  int64_t used = 0;
  std::error_code gone;
  for (const std::filesystem::path& path :
       std::filesystem::directory_iterator(UsageFolder(), gone)) {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    Shares shares = {};
    if (path.has_extension()) continue;
    if (flock(file.get(), LOCK_SH | LOCK_NB) == 0) {
      unlink(path.c_str());
    } else if (read(file.get(), shares.data(), sizeof(shares)) > 0) {
      used += shares[physical_gpu];
    }
  }
  return used;
}

bool Charge(int physical_gpu, int64_t bytes) {
  const auto lock = Lock();
  if (bytes > 0 && UsedMemory(physical_gpu) + bytes > TotalMemory())
    return false;
  static const int file = OwnFile();
  own_shares[physical_gpu] += bytes;
  // On a full disk the others count a little wrong.
  [[maybe_unused]] const ssize_t written =
      pwrite(file, own_shares.data(), sizeof(own_shares), 0);
  return true;
}

}  // namespace unstick::gpu_double
