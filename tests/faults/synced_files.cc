// Keeps in $SYNCED_FILES what a loss of power would leave: each file's bytes
// and each folder's entries as they were when it was last synced, by inode.
#include <dlfcn.h>
#include <linux/close_range.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>

namespace {

namespace fs = std::filesystem;

std::string KeyOf(const struct stat& file) {
  return std::to_string(file.st_dev) + "-" + std::to_string(file.st_ino);
}

void Record(const fs::path& source, const fs::path& folder) {
  struct stat file = {};
  if (stat(source.c_str(), &file) != 0) return;
  const fs::path draft = folder / ("draft-" + std::to_string(getpid()));
  std::ofstream out(draft, std::ios::binary);
  std::error_code gone;
  if (S_ISDIR(file.st_mode)) {
    for (const auto& entry : fs::directory_iterator(source, gone)) {
      struct stat inner = {};
      if (lstat(entry.path().c_str(), &inner) != 0) continue;
      out << KeyOf(inner) << (S_ISDIR(inner.st_mode) ? " d " : " f ")
          << entry.path().filename().string() << '\n';
    }
  } else if (file.st_size > 0) {
    out << std::ifstream(source, std::ios::binary).rdbuf();
  }
  out.close();
  fs::rename(draft, folder / KeyOf(file), gone);
}

int Sync(const char* call, int descriptor) {
  static const char* const folder = std::getenv("SYNCED_FILES");
  const int result =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_NEXT, call))(descriptor);
  if (result != 0 || folder == nullptr) return result;
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  const std::string source =
      "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(descriptor);
  // With descriptors of its own, it works when the process has none to spare,
  // and closing a file drops none of the process's locks.
  std::thread([&] {
    close_range(0, ~0U, CLOSE_RANGE_UNSHARE);
    Record(source, folder);
  }).join();
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" __attribute__((visibility("default"))) int fsync(int descriptor) {
  return Sync("fsync", descriptor);
}

extern "C" __attribute__((visibility("default"))) int fdatasync(
    int descriptor) {
  return Sync("fdatasync", descriptor);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
