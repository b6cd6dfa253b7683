#include "checkpoint/writer.h"

#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/json.h"
#include "checkpoint/model_config.h"
#include "checkpoint/reader.h"
#include "kernels/cpu/simd.h"
#include "model/limits.h"

namespace unstick {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr char kWeightsFile[] = "model.safetensors";
constexpr char kRecordFile[] = "unstick.json";
constexpr char kDigestKey[] = "unstick.digest";

bool IsOurFile(const fs::path& path) {
  const absl::StatusOr<File> file = File::OpenToRead(path);
  if (!file.ok()) return false;
  if (file->size_when_opened() == 0) return true;
  const absl::StatusOr<SafetensorsHeader> header = ReadHeader(*file);
  return header.ok() && header->metadata.contains(kDigestKey);
}

absl::Status CheckFolderIsOurs(const fs::path& path) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectory(path));
  const json record = ParseJson(
      ReadWholeFile(path / kRecordFile, kMaxModelFileBytes).value_or(""));
  const json ours = record.contains("files") ? record["files"] : json::array();
  for (const std::string& name : names) {
    // A trainer may have saved its masters over an earlier output.
    if (std::count(ours.begin(), ours.end(), name) > 0 &&
        (name != kWeightsFile || IsOurFile(path / name))) {
      continue;
    }
    return Refused(
        "{} holds {}, which Unstick did not write: choose another folder "
        "(--overwrite replaces only files)",
        path.native(), Quoted(name));
  }
  return absl::OkStatus();
}

// Wider types first, so that every tensor is aligned with no padding.
std::vector<StoredTensor> PlaceTensors(const Manifest& manifest) {
  std::vector<StoredTensor> placed;
  placed.reserve(manifest.tensors().size());
  for (const Tensor& tensor : manifest.tensors()) {
    placed.push_back({tensor.name, tensor.served_dtype(), tensor.shape});
  }
  uint64_t end = 0;
  for (uint64_t size : {8, 4, 2, 1}) {
    for (StoredTensor& tensor : placed) {
      if (SizeOf(tensor.dtype) != size) continue;
      tensor.offset = std::exchange(end, end + tensor.bytes());
    }
  }
  return placed;
}

}  // namespace

absl::Status CheckDestination(const Destination& destination) {
  const fs::path& path = destination.path;
  if (path.empty() || !RefusePickle(path.native(), "").ok()) {
    return Invalid("the output {} must be a .safetensors file or a folder",
                   Quoted(path.native()));
  }
  std::error_code error;
  if (!fs::exists(path, error)) return absl::OkStatus();
  if (fs::is_directory(path, error) != destination.is_folder()) {
    return Refused("{} exists, and is not a {}", path.native(),
                   destination.is_folder() ? "folder" : "file");
  }
  // Replacing it would leave the caller's shell in a deleted folder.
  if (fs::equivalent(path, ".", error)) {
    return Refused(
        "the output cannot be the current folder: name one inside it");
  }
  if (destination.is_folder()) return CheckFolderIsOurs(path);
  if (destination.overwrite || IsOurFile(path)) return absl::OkStatus();
  return Refused(
      "{} exists, and Unstick did not write it: add --overwrite to replace it",
      path.native());
}

absl::StatusOr<CheckpointWriter> CheckpointWriter::Create(
    Destination destination, std::shared_ptr<const Definition> definition,
    uint64_t step) {
  RETURN_IF_ERROR(CheckDestination(destination));
  CheckpointWriter writer;
  ASSIGN_OR_RETURN(writer.output_, StagedOutput::Create(destination.path));
  fs::path path = writer.output_->path();
  if (destination.is_folder()) {
    if (mkdir(path.c_str(), 0777) != 0) {
      return SystemError("cannot create", destination.path.native());
    }
    path /= kWeightsFile;
  }
  ASSIGN_OR_RETURN(writer.file_, File::Create(path, destination.path));
  writer.destination_ = std::move(destination);
  writer.tensors_ = PlaceTensors(definition->manifest);
  writer.definition_ = std::move(definition);
  writer.step_ = step;
  // The digest comes last, but its length is fixed.
  writer.data_start_ = writer.Header({}).size();
  return writer;
}

std::string CheckpointWriter::Header(const Digest& model_digest) const {
  const Rounding& rounding = definition_->rounding;
  Metadata metadata = {
      {"format", "pt"},
      {kDigestKey, ToHex(model_digest)},
      {"unstick.mode", std::string(ModeName(rounding.mode))},
      {"unstick.redraw_every", std::to_string(rounding.redraw_every)},
      {"unstick.seed", std::to_string(rounding.seed)},
      {"unstick.step", std::to_string(step_)}};
  std::vector<Tie> ties;
  for (const Tensor& tensor : definition_->manifest.tensors()) {
    if (tensor.aliases.empty()) continue;
    ties.emplace_back(tensor.aliases).push_back(tensor.name);
  }
  if (!ties.empty()) metadata[kTiesKey] = json(ties).dump();
  return SerializeHeader(tensors_, metadata);
}

absl::Status CheckpointWriter::Write(size_t tensor, uint64_t offset,
                                     std::span<const std::byte> bytes) {
  return file_.Write(data_start_ + tensors_[tensor].offset + offset, bytes);
}

absl::StatusOr<std::vector<Digest>> CheckpointWriter::Digests() const {
  std::vector<std::byte> buffer(uint64_t{1} << 19);
  std::vector<Digest> digests;
  for (const StoredTensor& tensor : tensors_) {
    const uint64_t size = SizeOf(tensor.dtype);
    Digest& digest = digests.emplace_back();
    for (uint64_t at = 0; at < tensor.bytes(); at += buffer.size()) {
      const uint64_t bytes = std::min(buffer.size(), tensor.bytes() - at);
      RETURN_IF_ERROR(
          file_.Read(data_start_ + tensor.offset + at, {buffer.data(), bytes}));
      const PassJob job = {.strip = {at / size, bytes / size},
                           .dtype = BitsOfSize(size),
                           .source = buffer.data()};
      digest.Add(cpu::SimdPass(job, {}).digest.value());
    }
  }
  return digests;
}

absl::Status CheckpointWriter::WriteFolderFiles(
    const Digest& model_digest) const {
  ModelFiles files = definition_->files;
  if (files.contains(kConfigFile)) {
    files[kConfigFile] =
        ConfigAsServed(files[kConfigFile], definition_->manifest);
  }
  const Rounding& rounding = definition_->rounding;
  json record = {{"format", 1},
                 {"seed", rounding.seed},
                 {"step", step_},
                 {"mode", ModeName(rounding.mode)},
                 {"redraw_every", rounding.redraw_every},
                 {"digest", ToHex(model_digest)},
                 {"files", {kWeightsFile, kRecordFile}}};
  for (const auto& [name, content] : files) record["files"].push_back(name);
  files[kRecordFile] = record.dump(2) + "\n";

  for (const auto& [name, content] : files) {
    ASSIGN_OR_RETURN(const File file, File::Create(output_->path() / name,
                                                   destination_.path / name));
    RETURN_IF_ERROR(file.Write(0, std::as_bytes(std::span(content))));
    RETURN_IF_ERROR(file.Sync());
  }
  return absl::OkStatus();
}

absl::Status CheckpointWriter::Commit(const Digest& model_digest) {
  const std::string header = Header(model_digest);
  RETURN_IF_ERROR(file_.Write(0, std::as_bytes(std::span(header))));
  RETURN_IF_ERROR(file_.Sync());
  if (destination_.is_folder()) RETURN_IF_ERROR(WriteFolderFiles(model_digest));
  // Again, since writing may have taken minutes.
  RETURN_IF_ERROR(CheckDestination(destination_));
  return output_->Commit();
}

}  // namespace unstick
