// A directory with a Hugging Face folder for each of a run's latest versions.
#ifndef UNSTICK_BRIDGE_ENGINES_VERSION_FOLDERS_H_
#define UNSTICK_BRIDGE_ENGINES_VERSION_FOLDERS_H_

#include <cstdint>
#include <filesystem>
#include <string>

#include "base/file.h"
#include "base/wait.h"
#include "unstick/v1/model.pb.h"

namespace unstick {

struct VersionFolder {
  std::filesystem::path path;
  Descriptor hold;  // Keeps other engines' drivers from removing it.
};

// Has `unstick pull` write the version from the sidecar at `address`, unless it
// is there already. Returns its folder, which is as readable as `directory`.
absl::StatusOr<VersionFolder> WriteVersionFolder(
    const std::filesystem::path& directory, const v1::Version& version,
    const std::string& address, const Cancelled& cancelled);

// The place in `directory` for a link that is this engine's own.
std::filesystem::path EngineLinkIn(const std::filesystem::path& directory,
                                   const std::string& engine);
// In one step, so that the link is never missing.
absl::Status PointLinkAt(const std::filesystem::path& link,
                         const VersionFolder& folder);

// Removes the run's older folders, so that `keep` are left with this version's.
// It touches nothing that Unstick did not write.
absl::Status PruneVersionFolders(const std::filesystem::path& directory,
                                 const v1::Version& version, uint32_t keep);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_VERSION_FOLDERS_H_
