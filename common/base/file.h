// Owned descriptors and mappings, and whole reads and writes.
#ifndef UNSTICK_BASE_FILE_H_
#define UNSTICK_BASE_FILE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "base/status.h"

namespace unstick {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// A shared mapping of a whole descriptor, which may be closed afterwards.
class Mapping {
 public:
  static absl::StatusOr<Mapping> Create(int fd, uint64_t size, bool writable);

  // Zeroed pages that stay put after a fork, as pinned ones must.
  static absl::StatusOr<Mapping> Anonymous(uint64_t size);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

  // Stops counting the pages against this process. Their content stays.
  void Evict() const;

 private:
  std::span<std::byte> bytes_;
};

// A regular file whose errors name it.
class File {
 public:
  static absl::StatusOr<File> OpenToRead(const std::filesystem::path& path);
  // Fails if the file exists. Errors call it `shown_as`.
  static absl::StatusOr<File> Create(const std::filesystem::path& path,
                                     std::string shown_as);

  absl::Status Read(uint64_t offset, std::span<std::byte> to) const;
  absl::Status Write(uint64_t offset, std::span<const std::byte> from) const;
  absl::Status Sync() const;

  // Fails if the file has been written to since it was opened.
  absl::Status CheckUnchanged() const;

  const std::string& name() const { return name_; }
  uint64_t size_when_opened() const { return size_; }

 private:
  Descriptor fd_;
  std::string name_;
  uint64_t size_ = 0;
  int64_t modified_ns_ = 0;
};

absl::StatusOr<std::string> ReadWholeFile(const std::filesystem::path& path,
                                          uint64_t largest);

// Makes the names in it last.
absl::Status SyncFolder(const std::filesystem::path& path);

// Tells a file from another that has taken its name since.
struct FileId {
  uint64_t device = 0;
  uint64_t inode = 0;

  // Nothing if there is no such file.
  static std::optional<FileId> Of(const std::filesystem::path& path);
  static std::optional<FileId> Of(const Descriptor& fd);
  bool operator==(const FileId&) const = default;
};

// Holds an exclusive lock on `path` until the descriptor is closed. Fails with
// kAlreadyExists if another process has it.
absl::StatusOr<Descriptor> LockFile(const std::filesystem::path& path);

}  // namespace unstick

#endif  // UNSTICK_BASE_FILE_H_
