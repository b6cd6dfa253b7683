#include "bridge/disk/weights_dir.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/numbers.h>
#include <spdlog/spdlog.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <string_view>

#include "base/text.h"
#include "bridge/disk/weights_file.h"
#include "bridge/fault_point.h"
#include "proto/convert_cluster.h"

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

// Other sidecars may be removing it too, or still be writing there.
absl::Status RemoveFolder(const fs::path& folder) {
  constexpr int kAttempts = 20;
  std::error_code error;
  for (int i = 0; i < kAttempts && FileId::Of(folder); ++i)
    fs::remove_all(folder, error);
  if (!error || !FileId::Of(folder)) return absl::OkStatus();
  return Refused("cannot remove {}: {}", folder.native(), error.message());
}

}  // namespace

absl::StatusOr<std::unique_ptr<WeightsDir>> WeightsDir::Open(
    const fs::path& root, uint64_t kept) {
  RETURN_IF_ERROR(MakeFolder(root));
  if (access(root.c_str(), R_OK | W_OK | X_OK) != 0) {
    return SystemError("cannot write to", root.native());
  }
  return std::unique_ptr<WeightsDir>(new WeightsDir(root, kept));
}

// So the removal of a deleted run cannot touch a later one of its name.
fs::path WeightsDir::FolderOf(const v1::WeightsLabel& label) const {
  std::string run = FolderName("run", label.run());
  if (label.incarnation() > 0) run += fmt::format("@{}", label.incarnation());
  return root_ / FolderName("ledger", label.ledger_id()) / run;
}

fs::path WeightsDir::OwnPart(const v1::WeightsLabel& label) {
  std::shared_ptr<Claim> claim;
  {
    const MutexLock lock(mutex_);
    if (!claims_.contains(label.run())) return {};
    claim = claims_.at(label.run());
  }
  // Someone may have removed the folder.
  const bool stands =
      claim->part.parent_path() == FolderOf(label) &&
      FileId::Of(claim->lock) == FileId::Of(claim->part / kLockName);
  return stands ? claim->part : fs::path();
}

fs::path WeightsDir::OwnFile(const v1::WeightsLabel& label) {
  const fs::path own = OwnPart(label);
  return own.empty() ? own : VersionPath(own, label.number());
}

void WeightsDir::TakePart(const std::string& run, Claim claim) {
  // The earlier one's file is closed after the lock.
  auto other = std::make_shared<Claim>(std::move(claim));
  const MutexLock lock(mutex_);
  claims_[run].swap(other);
}

std::shared_ptr<const void> WeightsDir::Release(const std::string& run) {
  const MutexLock lock(mutex_);
  const auto claim = claims_.extract(run);
  return claim ? claim.mapped() : nullptr;
}

absl::StatusOr<fs::path> WeightsDir::ClaimPart(const v1::WeightsLabel& label,
                                               uint64_t origin) {
  const fs::path run = FolderOf(label);
  // Another sidecar may have written its share of this commit, and stopped.
  const auto is_used = [&](const fs::path& part) {
    return HasOrigin(VersionPath(part, label.number()), origin);
  };
  if (fs::path own = OwnPart(label); !own.empty() && !is_used(own)) return own;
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
    TakePart(label.run(), {part, *std::move(lock)});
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
    const std::function<absl::Status(const File&)>& write,
    const IsPinned& is_pinned) {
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
  Prune(part, label.number(), is_pinned);
  return absl::OkStatus();
}

void WeightsDir::SetDoomed(const fs::path& file, bool doomed) {
  const MutexLock lock(mutex_);
  if (doomed) {
    doomed_.insert(file);
  } else {
    doomed_.erase(file);
  }
}

bool WeightsDir::IsDoomed(const fs::path& file) {
  const MutexLock lock(mutex_);
  return doomed_.contains(file);
}

// Files above `newest` do not count: the ledger may be back from a backup.
void WeightsDir::Prune(const fs::path& part, uint64_t newest,
                       const IsPinned& is_pinned) {
  const std::set<uint64_t> numbers = NumbersIn(part, VersionPath);
  uint64_t kept = 0;
  for (auto number = numbers.rbegin(); number != numbers.rend(); ++number) {
    if (*number > newest || ++kept <= kept_ || is_pinned(*number)) continue;
    const fs::path path = VersionPath(part, *number);
    // A survey that follows a later pin must not count on it.
    SetDoomed(path, true);
    if (!is_pinned(*number) && unlink(path.c_str()) != 0) {
      spdlog::warn("{}",
                   MessageOf(SystemError("cannot remove", path.native())));
    }
    SetDoomed(path, false);
  }
}

void WeightsDir::PruneParts(const v1::WeightsLabel& newest,
                            const IsPinned& is_pinned) {
  const fs::path run = FolderOf(newest);
  const fs::path own = OwnPart(newest);
  for (const uint64_t number : NumbersIn(run, PartPath)) {
    const fs::path part = PartPath(run, number);
    const auto lock = part == own ? Descriptor() : LockFile(part / kLockName);
    if (lock.ok()) Prune(part, newest.number(), is_pinned);
  }
}

absl::Status WeightsDir::Remove(const std::string& ledger_id,
                                std::span<const v1::Deletion> deletions) const {
  std::map<std::string, uint64_t> next;  // Incarnations, by folder.
  for (const v1::Deletion& deletion : deletions)
    next[FolderName("run", deletion.run())] = deletion.incarnation();
  absl::Status outcome;
  for (const fs::path& folder :
       EntriesOf(root_ / FolderName("ledger", ledger_id))) {
    const std::string name = folder.filename();
    const size_t at = name.find('@');
    const auto deleted = next.find(name.substr(0, at));
    uint64_t incarnation = 0;
    if (deleted != next.end() &&
        (at == std::string::npos ||
         absl::SimpleAtoi(name.substr(at + 1), &incarnation)) &&
        incarnation < deleted->second) {
      outcome.Update(RemoveFolder(folder));
    }
  }
  return outcome;
}

void WeightsDir::Survey(v1::WeightsLabel label, v1::Surveyed& answer) {
  const fs::path run = FolderOf(label);
  const fs::path own = OwnPart(label);
  std::map<uint64_t, std::vector<fs::path>> files;  // By version.
  for (const uint64_t number : NumbersIn(run, PartPath)) {
    const fs::path part = PartPath(run, number);
    for (const uint64_t version : NumbersIn(part, VersionPath))
      files[version].push_back(VersionPath(part, version));
  }
  std::vector<Holding> holdings;
  for (auto& [version, paths] : files) {
    label.set_number(version);
    if (std::ranges::count(paths, VersionPath(own, version)) > 0)
      paths = {VersionPath(own, version)};
    for (const fs::path& path : paths) {
      if (IsDoomed(path)) continue;
      const auto file = WeightsFile::Inspect(path, label);
      if (!file.ok()) continue;
      const Storage& storage = *file->storage();
      v1::Surveyed::File& found = *answer.add_files();
      found.set_number(version);
      found.set_digest(Printable(file->digest()));
      found.set_origin(file->origin());
      found.set_definition(StoredFingerprint(storage.definition));
      found.set_holding(std::ranges::find(holdings, storage.holding) -
                        holdings.begin());
      if (found.holding() < holdings.size()) continue;
      *answer.add_holdings() = ToProto(holdings.emplace_back(storage.holding));
    }
  }
}

absl::Status WeightsDir::Get(
    const v1::WeightsLabel& label,
    const std::function<absl::Status(const fs::path&)>& read) {
  const fs::path run = FolderOf(label);
  const fs::path own = OwnPart(label);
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
    if (part != own) TakePart(label.run(), {part, *std::move(lock)});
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
