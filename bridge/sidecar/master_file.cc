#include "bridge/sidecar/master_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <utility>

#include "base/text.h"

namespace unstick {
namespace {

// Shards may share bytes, or lie in holes. Reading a hole takes a page of this
// process's memory, so they may exceed what the client has written only so far.
constexpr uint64_t kMaxReadsPerFileByte = 4;
constexpr uint64_t kFreeFileBytes = uint64_t{1} << 30;

}  // namespace

absl::StatusOr<MasterFile> MasterFile::Map(
    const Descriptor& file, std::vector<uint64_t> offsets,
    std::span<const StreamEntry> shards) {
  if (!file.valid()) return Invalid("the masters' file was not handed over");
  // Reading any other file could end this process with SIGBUS.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs system = {};
  struct stat info = {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 ||
      fstatfs(file.get(), &system) != 0 || system.f_type != TMPFS_MAGIC ||
      fstat(file.get(), &info) != 0) {
    return Invalid("the masters' file is not a memfd sealed against shrinking");
  }
  if (offsets.size() != shards.size()) {
    return Invalid("there are {} file offsets for {}", offsets.size(),
                   Counted(shards.size(), "shard"));
  }
  const auto size = static_cast<uint64_t>(info.st_size);
  uint64_t total = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const uint64_t bytes = shards[i].end() - shards[i].offset;
    if (offsets[i] > size || bytes > size - offsets[i]) {
      return Invalid("shard {} does not fit the masters' file of {} bytes", i,
                     size);
    }
    total += bytes;
  }
  const uint64_t written = static_cast<uint64_t>(info.st_blocks) * S_BLKSIZE;
  if (total > kFreeFileBytes + kMaxReadsPerFileByte * written) {
    return Invalid(
        "the shards have {}, but only {} of the masters' file has been written",
        FormatBytes(total), FormatBytes(written));
  }
  MasterFile result;
  ASSIGN_OR_RETURN(result.mapping_,
                   Mapping::Create(file.get(), size, /*writable=*/false));
  result.offsets_ = std::move(offsets);
  return result;
}

}  // namespace unstick
