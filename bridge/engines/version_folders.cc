#include "bridge/engines/version_folders.h"

#include <fcntl.h>
#include <re2/re2.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include <csignal>
#include <map>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/process.h"
#include "base/text.h"
#include "bridge/engines/http.h"
#include "checkpoint/writer.h"

namespace unstick {
namespace {

namespace fs = std::filesystem;

constexpr double kLongestWrite = 6 * 3600;

// As `unstick pull` recorded it, or empty.
std::string DigestIn(const fs::path& folder) {
  const auto text = ReadWholeFile(folder / "unstick.json", 1 << 20);
  return text.ok() ? TextAt(Json::parse(*text, nullptr, false), "/digest") : "";
}

// Not valid if another's hold is in the way.
Descriptor Hold(const fs::path& folder, int kind) {
  Descriptor file(open((folder / "unstick.json").c_str(), O_RDWR | O_CLOEXEC));
  return flock(file.get(), kind | LOCK_NB) == 0 ? std::move(file)
                                                : Descriptor();
}

// Two runs would overwrite each other's versions.
absl::Status Claim(const fs::path& directory, const std::string& run) {
  const fs::path marker = directory / ".run";
  const absl::StatusOr<std::string> owner = ReadWholeFile(marker, 4096);
  if (owner.ok() && !owner->empty()) {
    if (*owner == run) return absl::OkStatus();
    return Refused("{} holds the versions of run {}: choose another --folder",
                   Printable(directory.native()), Quoted(*owner));
  }
  unlink(marker.c_str());
  ASSIGN_OR_RETURN(const File file, File::Create(marker, marker));
  return file.Write(0, std::as_bytes(std::span(run)));
}

// Engines may share a directory.
absl::StatusOr<Descriptor> Lock(const fs::path& directory,
                                const Cancelled& cancelled) {
  absl::StatusOr<Descriptor> lock;
  Poll(After(kLongestWrite), [&] {
    lock = LockFile(directory / ".lock");
    return !absl::IsAlreadyExists(lock.status()) || cancelled();
  });
  return lock;
}

absl::Status Pull(const fs::path& folder, const v1::Version& version,
                  const std::string& address, const Cancelled& cancelled) {
  const Descriptor errors(memfd_create("errors", MFD_CLOEXEC));
  if (!errors.valid()) return SystemError("cannot write", folder.native());
  ASSIGN_OR_RETURN(
      const auto child,
      Process::Start({"pull", folder, "--quiet", "--address=" + address,
                      "--run=" + version.run(),
                      fmt::format("--version={}", version.number())},
                     errors.get(), STDERR_FILENO));
  const auto ended = [&] { return child->Outcome().has_value(); };
  Poll(After(kLongestWrite), [&] { return ended() || cancelled(); });
  if (child->Outcome() == "exited with 0") return absl::OkStatus();
  child->Signal(SIGTERM);  // So that it removes what it has written.
  Poll(After(2), ended);
  std::string said(2000, '\0');
  said.resize(
      std::max<ssize_t>(1, pread(errors.get(), said.data(), said.size(), 0)) -
      1);
  return Unavailable("cannot write {}: `unstick pull` {}: {}",
                     Printable(folder.native()),
                     child->Outcome().value_or("was stopped"), Printable(said));
}

// This process's umask would hide it from an engine under another user.
absl::Status Share(const fs::path& folder) try {
  using enum fs::perms;
  const fs::perms granted = fs::status(folder.parent_path()).permissions();
  const auto share = [&](const fs::path& path) {
    const fs::perms entering =
        fs::is_directory(path) ? group_exec | others_exec : none;
    fs::permissions(path, granted & (group_read | others_read | entering),
                    fs::perm_options::add);
  };
  for (const fs::path& path : fs::recursive_directory_iterator(folder))
    share(path);
  share(folder);
  return absl::OkStatus();
} catch (const fs::filesystem_error& error) {
  return Refused("{}", Printable(error.what()));
}

}  // namespace

absl::StatusOr<VersionFolder> WriteVersionFolder(const fs::path& directory,
                                                 const v1::Version& version,
                                                 const std::string& address,
                                                 const Cancelled& cancelled) {
  std::error_code error;
  fs::create_directories(directory, error);
  if (error) {
    return Refused("cannot create {}: {}", Printable(directory.native()),
                   error.message());
  }
  ASSIGN_OR_RETURN(const Descriptor lock, Lock(directory, cancelled));
  fs::path folder = directory / fmt::format("version-{}", version.number());
  RETURN_IF_ERROR(Claim(directory, version.run()));
  if (DigestIn(folder) != version.digest()) {
    RETURN_IF_ERROR(Pull(folder, version, address, cancelled));
    RETURN_IF_ERROR(Share(folder));
  }
  return VersionFolder{folder, Hold(folder, LOCK_SH)};
}

fs::path EngineLinkIn(const fs::path& directory, const std::string& engine) {
  return directory / fmt::format(".engine-{:016x}",
                                 XXH3_64bits(engine.data(), engine.size()));
}

absl::Status PointLinkAt(const fs::path& link,
                         const VersionFolder& folder) try {
  const fs::path fresh = link.native() + ".new";
  fs::remove(fresh);
  fs::create_directory_symlink(folder.path.filename(), fresh);
  fs::rename(fresh, link);
  return absl::OkStatus();
} catch (const fs::filesystem_error& error) {
  return Refused("{}", Printable(error.what()));
}

absl::Status PruneVersionFolders(const fs::path& directory,
                                 const v1::Version& version,
                                 uint32_t keep) try {
  std::map<uint64_t, fs::path> older;
  for (const fs::path& folder : fs::directory_iterator(directory)) {
    uint64_t number = 0;
    if (RE2::FullMatch(folder.filename().native(), R"(version-([1-9]\d*))",
                       &number) &&
        number < version.number() && !DigestIn(folder).empty() &&
        CheckDestination({folder}).ok()) {
      older[number] = folder;
    }
  }
  for (; older.size() >= keep; older.erase(older.begin())) {
    const Descriptor hold = Hold(older.begin()->second, LOCK_EX);
    if (!hold.valid()) continue;
    // Renamed first, so that no folder is ever seen half gone.
    const fs::path doomed = directory / (".removing-" + RandomId());
    std::error_code gone;  // Another engine's driver may have come first.
    fs::rename(older.begin()->second, doomed, gone);
    if (gone && gone != std::errc::no_such_file_or_directory) {
      throw fs::filesystem_error("cannot remove", older.begin()->second, gone);
    }
    fs::remove_all(doomed);
  }
  return absl::OkStatus();
} catch (const fs::filesystem_error& error) {
  return Refused("{}", Printable(error.what()));
}

}  // namespace unstick
