#include "bridge/disk/weights_dir.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <string_view>

#include "base/text.h"
#include "bridge/disk/weights_file.h"
#include "bridge/fault_point.h"

namespace unstick {
namespace {

namespace fs = std::filesystem;

// The ledger may share the disk, and commits must go on.
constexpr uint64_t kLeftFree = 32 << 20;
constexpr char kLockName[] = "lock";

std::string FolderName(std::string_view kind, std::string_view name) {
  const bool plain = std::ranges::all_of(name, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
  if (plain && name.size() <= 100) return fmt::format("{}-{}", kind, name);
  const XXH128_hash_t hash = XXH3_128bits(name.data(), name.size());
  return fmt::format("{}+{:016x}{:016x}", kind, hash.high64, hash.low64);
}

fs::path PartPath(const fs::path& run, uint64_t number) {
  return run / fmt::format("part-{}", number);
}

fs::path VersionPath(const fs::path& part, uint64_t number) {
  return part / fmt::format("version-{}.weights", number);
}

std::vector<fs::path> EntriesOf(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
}

// The numbers for which `path_of` names an entry of the folder.
std::set<uint64_t> NumbersIn(const fs::path& folder,
                             fs::path (*path_of)(const fs::path&, uint64_t)) {
  std::set<uint64_t> numbers;
  for (const fs::path& path : EntriesOf(folder)) {
    const std::string name = path.filename();
    uint64_t number = 0;
    std::from_chars(name.data() + (name.find('-') + 1),
                    name.data() + name.size(), number);
    if (path_of(folder, number) == path) numbers.insert(number);
  }
  return numbers;
}

absl::Status MakeFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (!error) return absl::OkStatus();
  return Refused("cannot create {}: {}", path.native(), error.message());
}

absl::Status SyncFolder(const fs::path& path) {
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems have no such thing.
  if (fd.valid() && (fsync(fd.get()) == 0 || errno == EINVAL)) {
    return absl::OkStatus();
  }
  return SystemError("cannot sync", path.native());
}

bool IsStillAt(const Descriptor& fd, const fs::path& path) {
  struct stat held = {};
  struct stat named = {};
  return fstat(fd.get(), &held) == 0 && stat(path.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino && held.st_dev == named.st_dev;
}

}  // namespace

absl::StatusOr<WeightsDir> WeightsDir::Open(const fs::path& root,
                                            uint64_t kept) {
  RETURN_IF_ERROR(MakeFolder(root));
  if (access(root.c_str(), R_OK | W_OK | X_OK) != 0) {
    return SystemError("cannot write to", root.native());
  }
  return WeightsDir(root, kept);
}

fs::path WeightsDir::FolderOf(const v1::WeightsLabel& label) const {
  return root_ / FolderName("ledger", label.ledger_id()) /
         FolderName("run", label.run());
}

fs::path WeightsDir::OwnPart(const fs::path& run) {
  const auto claim = claims_.find(run);
  if (claim == claims_.end()) return {};
  const auto& [part, lock] = claim->second;
  if (IsStillAt(lock, part / kLockName)) return part;
  claims_.erase(claim);  // Someone has removed the folder.
  return {};
}

absl::StatusOr<fs::path> WeightsDir::ClaimPart(const v1::WeightsLabel& label,
                                               uint64_t origin) {
  const fs::path run = FolderOf(label);
  // Another sidecar may have written its share of this commit, and stopped.
  const auto is_used = [&](const fs::path& part) {
    return HasOrigin(VersionPath(part, label.number()), origin);
  };
  if (fs::path own = OwnPart(run); !own.empty() && !is_used(own)) return own;
  for (uint64_t number = 0;; ++number) {
    fs::path part = PartPath(run, number);
    RETURN_IF_ERROR(MakeFolder(part));
    absl::StatusOr<Descriptor> lock = LockFile(part / kLockName);
    if (absl::IsAlreadyExists(lock.status())) continue;
    RETURN_IF_ERROR(lock.status());
    if (is_used(part)) continue;
    for (const fs::path& folder : {run, run.parent_path(), root_}) {
      RETURN_IF_ERROR(SyncFolder(folder));
    }
    claims_[run] = {part, *std::move(lock)};
    return part;
  }
}

absl::Status WeightsDir::CheckRoom(uint64_t bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(root_, error);
  // Where that is not known, the write itself will tell.
  if (error || space.capacity == 0 || space.available >= bytes + kLeftFree) {
    return absl::OkStatus();
  }
  return Exhausted(
      "the disk of {} is full: it has {} free, {} are to be written, and {} "
      "must stay free",
      root_.native(), FormatBytes(space.available), FormatBytes(bytes),
      FormatBytes(kLeftFree));
}

absl::Status WeightsDir::Put(
    const v1::WeightsLabel& label, uint64_t origin,
    const std::function<absl::Status(const File&)>& write) {
  ASSIGN_OR_RETURN(const fs::path part, ClaimPart(label, origin));
  const fs::path partial = part / "partial";
  const fs::path path = VersionPath(part, label.number());
  unlink(partial.c_str());  // Left by a crash.
  const absl::Cleanup tidy = [&] { unlink(partial.c_str()); };
  ASSIGN_OR_RETURN(const File file, File::Create(partial, path));
  RETURN_IF_ERROR(write(file));
  FaultPoint("disk.written");
  if (rename(partial.c_str(), path.c_str()) != 0) {
    return SystemError("cannot create", path.native());
  }
  RETURN_IF_ERROR(SyncFolder(part));
  Prune(part, label.number());
  return absl::OkStatus();
}

// Files above `newest` do not count: the ledger may be back from a backup.
void WeightsDir::Prune(const fs::path& part, uint64_t newest) const {
  const std::set<uint64_t> numbers = NumbersIn(part, VersionPath);
  uint64_t kept = 0;
  for (auto number = numbers.rbegin(); number != numbers.rend(); ++number) {
    if (*number > newest || ++kept <= kept_) continue;
    const fs::path path = VersionPath(part, *number);
    if (unlink(path.c_str()) == 0) continue;
    spdlog::warn("{}", MessageOf(SystemError("cannot remove", path.native())));
  }
}

absl::Status WeightsDir::Get(
    const v1::WeightsLabel& label,
    const std::function<absl::Status(const fs::path&)>& read) {
  const fs::path run = FolderOf(label);
  const fs::path own = OwnPart(run);
  std::vector<fs::path> parts;
  for (const uint64_t number : NumbersIn(run, PartPath)) {
    parts.push_back(PartPath(run, number));
  }
  std::ranges::stable_partition(parts, [&](auto& part) { return part == own; });

  absl::Status problem;
  bool taken = false;
  for (const fs::path& part : parts) {
    const fs::path path = VersionPath(part, label.number());
    if (access(path.c_str(), F_OK) != 0 && errno == ENOENT) continue;
    absl::StatusOr<Descriptor> lock = Descriptor();
    if (part != own) lock = LockFile(part / kLockName);
    if (absl::IsAlreadyExists(lock.status())) {
      taken = true;
      continue;
    }
    const absl::Status outcome = lock.ok() ? read(path) : lock.status();
    problem.Update(outcome);
    if (!outcome.ok()) continue;
    if (part != own) claims_[run] = {part, *std::move(lock)};
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(problem);
  return NotFound("{} has no file of it{}", run.native(),
                  taken ? " but those that other sidecars have taken" : "");
}

std::set<uint64_t> WeightsDir::Older(const v1::WeightsLabel& label) const {
  const fs::path run = FolderOf(label);
  std::set<uint64_t> numbers;
  for (const uint64_t part : NumbersIn(run, PartPath)) {
    numbers.merge(NumbersIn(PartPath(run, part), VersionPath));
  }
  numbers.erase(numbers.lower_bound(label.number()), numbers.end());
  return numbers;
}

std::vector<std::string> WeightsDir::Foreign(
    const std::string& ledger_id) const {
  std::vector<std::string> folders;
  for (const fs::path& path : EntriesOf(root_)) {
    const std::string name = path.filename();
    if (name.starts_with("ledger-") &&
        name != FolderName("ledger", ledger_id)) {
      folders.push_back(Printable(path.native()));
    }
  }
  return folders;
}

}  // namespace unstick
