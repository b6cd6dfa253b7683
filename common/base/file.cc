#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"

namespace unstick {
namespace {

int64_t ModifiedNs(const struct stat& info) {
  return info.st_mtim.tv_sec * 1'000'000'000 + info.st_mtim.tv_nsec;
}

}  // namespace

Descriptor::~Descriptor() {
  if (valid()) close(fd_);
}

absl::StatusOr<Mapping> Mapping::Anonymous(uint64_t size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) return SystemError("cannot allocate", "memory");
  Mapping mapping;
  mapping.bytes_ = {static_cast<std::byte*>(address), size};
  return mapping;
}

absl::StatusOr<Mapping> Mapping::Create(int fd, uint64_t size, bool writable) {
  // Touching a page past the end would be a crash, not an error.
  struct stat info = {};
  if (fstat(fd, &info) != 0) return SystemError("cannot inspect", "a buffer");
  if (static_cast<uint64_t>(info.st_size) < size) {
    return Internal("a buffer of {} bytes was announced as {}", info.st_size,
                    size);
  }
  void* address =
      mmap(nullptr, size, writable ? PROT_READ | PROT_WRITE : PROT_READ,
           writable ? MAP_SHARED | MAP_POPULATE : MAP_SHARED, fd, 0);
  if (address == MAP_FAILED) return SystemError("cannot map", "a buffer");
  Mapping mapping;
  mapping.bytes_ = {static_cast<std::byte*>(address), size};
  return mapping;
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void Mapping::Evict() const {
  madvise(bytes_.data(), bytes_.size(), MADV_DONTNEED);
}

absl::StatusOr<File> File::OpenToRead(const std::filesystem::path& path) {
  File file;
  file.name_ = path.string();
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  file.fd_ = Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (!file.fd_.valid() || fstat(file.fd_.get(), &info) != 0) {
    return SystemError("cannot open", file.name_);
  }
  if (!S_ISREG(info.st_mode)) {
    return Invalid("{} is not a regular file", file.name_);
  }
  file.size_ = info.st_size;
  file.modified_ns_ = ModifiedNs(info);
  return file;
}

absl::StatusOr<File> File::Create(const std::filesystem::path& path,
                                  std::string shown_as) {
  File file;
  file.name_ = std::move(shown_as);
  file.fd_ = Descriptor(
      open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file.fd_.valid()) return SystemError("cannot create", file.name_);
  return file;
}

absl::Status File::Read(uint64_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t done =
        pread(fd_.get(), to.data(), to.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) return SystemError("cannot read", name_);
    if (done == 0) return Invalid("{} is truncated at byte {}", name_, offset);
    offset += done;
    to = to.subspan(done);
  }
  return absl::OkStatus();
}

absl::Status File::Write(uint64_t offset,
                         std::span<const std::byte> from) const {
  while (!from.empty()) {
    const ssize_t done =
        pwrite(fd_.get(), from.data(), from.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) return SystemError("cannot write", name_);
    offset += done;
    from = from.subspan(done);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  if (fsync(fd_.get()) != 0) return SystemError("cannot write", name_);
  return absl::OkStatus();
}

absl::Status File::CheckUnchanged() const {
  struct stat info = {};
  if (fstat(fd_.get(), &info) != 0) return SystemError("cannot inspect", name_);
  if (static_cast<uint64_t>(info.st_size) != size_ ||
      ModifiedNs(info) != modified_ns_) {
    return Invalid("{} changed while it was being read", name_);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path,
                                          uint64_t largest) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  if (file.size_when_opened() > largest) {
    return Invalid("{} is {}, above the limit of {}", file.name(),
                   FormatBytes(file.size_when_opened()), FormatBytes(largest));
  }
  std::string content(file.size_when_opened(), '\0');
  RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(content))));
  return content;
}

absl::Status SyncFolder(const std::filesystem::path& path) {
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems have no such thing.
  if (fd.valid() && (fsync(fd.get()) == 0 || errno == EINVAL)) {
    return absl::OkStatus();
  }
  return SystemError("cannot sync", path.native());
}

std::optional<FileId> FileId::Of(const std::filesystem::path& path) {
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0) return std::nullopt;
  return FileId{info.st_dev, info.st_ino};
}

std::optional<FileId> FileId::Of(const Descriptor& fd) {
  struct stat info = {};
  if (fstat(fd.get(), &info) != 0) return std::nullopt;
  return FileId{info.st_dev, info.st_ino};
}

absl::StatusOr<Descriptor> LockFile(const std::filesystem::path& path) {
  Descriptor fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!fd.valid()) return SystemError("cannot open", path.native());
  if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return fd;
  if (errno == EWOULDBLOCK) return absl::AlreadyExistsError("locked");
  return SystemError("cannot lock", path.native());
}

}  // namespace unstick
