#include "checkpoint/staged_output.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>

#include "base/file.h"
#include "base/mutex.h"

namespace unstick {
namespace {

namespace fs = std::filesystem;

struct Unfinished {
  // Turns at making, moving and removing them, so that an interrupt finds each
  // either unfinished or in its place.
  Mutex changing;
  std::set<fs::path> directories ABSL_GUARDED_BY(changing);
};

Unfinished& AllUnfinished() {
  static auto* const all = new Unfinished();
  return *all;
}

// Some network file systems cannot do this, and the rename stands regardless.
void TrySyncDirectory(const fs::path& path) {
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (fd.valid()) fsync(fd.get());
}

}  // namespace

absl::StatusOr<std::unique_ptr<StagedOutput>> StagedOutput::Create(
    const fs::path& destination) {
  std::unique_ptr<StagedOutput> output(new StagedOutput());
  std::error_code error;
  // Resolves links, so that the output lands where they point.
  fs::path place =
      fs::weakly_canonical(fs::absolute(destination, error), error);
  if (error) {
    return Invalid("cannot write {}: {}", destination.native(),
                   error.message());
  }
  output->destination_ = place.has_filename() ? place : place.parent_path();
  // Folders that are missing on the way are made only on success.
  fs::path parent = output->destination_.parent_path();
  while (parent.has_relative_path() && !fs::exists(parent, error)) {
    parent = parent.parent_path();
  }
  std::string staging = parent / ".unstick-partial-XXXXXX";
  const MutexLock lock(AllUnfinished().changing);
  if (mkdtemp(staging.data()) == nullptr) {
    return SystemError("cannot write in", parent.native());
  }
  output->staging_ = staging;
  AllUnfinished().directories.insert(staging);
  return output;
}

StagedOutput::~StagedOutput() {
  if (staging_.empty()) return;
  const MutexLock lock(AllUnfinished().changing);
  std::error_code ignored;
  fs::remove_all(staging_, ignored);
  AllUnfinished().directories.erase(staging_);
}

absl::Status StagedOutput::Commit() {
  const MutexLock lock(AllUnfinished().changing);
  const fs::path from = path();
  const char* to = destination_.c_str();
  // What was private stays private.
  struct stat old = {};
  if (stat(to, &old) == 0 && chmod(from.c_str(), old.st_mode & 07777) != 0) {
    return SystemError("cannot keep the permissions of", destination_.native());
  }
  TrySyncDirectory(from);
  std::error_code reported_by_rename;
  fs::create_directories(destination_.parent_path(), reported_by_rename);
  bool done = std::rename(from.c_str(), to) == 0;
  // A folder with files in it can only be swapped out.
  if (!done && (errno == ENOTEMPTY || errno == EEXIST)) {
    done =
        renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to, RENAME_EXCHANGE) == 0;
    if (!done && errno == EINVAL) {
      return Refused(
          "this file system cannot replace the folder {} in one step: remove "
          "it first",
          destination_.native());
    }
  }
  if (!done) return SystemError("cannot write", destination_.native());
  TrySyncDirectory(destination_.parent_path());
  return absl::OkStatus();
}

void StagedOutput::AbandonAll() {
  AllUnfinished().changing.LockForGood();
  for (const fs::path& directory : AllUnfinished().directories) {
    // The writer may add a file meanwhile, but not once its folder has gone.
    std::error_code error;
    for (int tries = 0; tries < 100 && fs::exists(directory, error); ++tries) {
      fs::remove_all(directory, error);
    }
  }
}

}  // namespace unstick
