// One sidecar's part of one version, as a file. docs/formats.md describes it.
#ifndef UNSTICK_BRIDGE_DISK_WEIGHTS_FILE_H_
#define UNSTICK_BRIDGE_DISK_WEIGHTS_FILE_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/file.h"
#include "bridge/sidecar/storage.h"

namespace unstick {

// The data goes through `window` piece by piece. Each call fills or takes its
// first `size` bytes, which lie at `offset` in the sidecar's buffer.
struct Pieces {
  std::span<std::byte> window;
  std::function<absl::Status(uint64_t offset, uint64_t size)> each;
};

// Into an empty file, which is synced if this succeeds.
absl::Status WriteWeightsFile(const File& file, const v1::WeightsLabel& label,
                              uint64_t origin, const Storage& storage,
                              const Pieces& pieces);

// Whether there is a file with a sound header that has this origin.
bool HasOrigin(const std::filesystem::path& path, uint64_t origin);

// Equal for the definitions that a file cannot tell apart.
uint64_t StoredFingerprint(const Definition& definition);

class WeightsFile {
 public:
  // Checks all but the data. `definition` has no files.
  static absl::StatusOr<WeightsFile> Open(const std::filesystem::path& path,
                                          const v1::WeightsLabel& label,
                                          const Definition& definition);

  // The same, but takes the file's word for the digest and the definition.
  static absl::StatusOr<WeightsFile> Inspect(const std::filesystem::path& path,
                                             const v1::WeightsLabel& label);

  const std::string& digest() const { return digest_; }
  const std::shared_ptr<const Storage>& storage() const { return storage_; }
  uint64_t origin() const { return origin_; }

  // What it has handed out is sound only if it succeeds.
  absl::Status Read(const Pieces& pieces) const;

 private:
  // With no definition, it inspects.
  static absl::StatusOr<WeightsFile> Check(const std::filesystem::path& path,
                                           v1::WeightsLabel label,
                                           const Definition* definition);

  File file_;
  std::string digest_;
  uint64_t data_start_ = 0;
  uint64_t origin_ = 0;
  std::shared_ptr<const Storage> storage_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_DISK_WEIGHTS_FILE_H_
