#include "checkpoint/writer.h"

#include <sys/stat.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/json.h"
#include "checkpoint/model_config.h"
#include "checkpoint/reader.h"
#include "checkpoint/transpose.h"
#include "kernels/cpu/simd.h"
#include "model/limits.h"
#include "model/names.h"

namespace unstick {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr char kDigestKey[] = "unstick.digest";

bool IsOurFile(const fs::path& path) {
  const absl::StatusOr<File> file = File::OpenToRead(path);
  if (!file.ok()) return false;
  if (file->size_when_opened() == 0) return true;
  const absl::StatusOr<SafetensorsHeader> header = ReadHeader(*file);
  return header.ok() && header->metadata.contains(kDigestKey);
}

// `folder` is `root` or lies in it.
absl::Status CheckHoldsOnly(const json& ours, const fs::path& root,
                            const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ListDirectory(root / folder));
  for (const std::string& leaf : names) {
    const std::string name = folder / leaf;
    std::error_code error;
    if (IsModelFolder(name) && !ours.empty() &&
        fs::is_directory(root / name, error)) {
      RETURN_IF_ERROR(CheckHoldsOnly(ours, root, name));
      continue;
    }
    // A trainer may have saved its masters over an earlier output.
    if (std::count(ours.begin(), ours.end(), name) > 0 &&
        (!name.ends_with(".safetensors") || IsOurFile(root / name))) {
      continue;
    }
    return Refused(
        "{} holds {}, which Unstick did not write: choose another folder "
        "(--overwrite replaces only files)",
        root.native(), Quoted(name));
  }
  return absl::OkStatus();
}

absl::Status CheckFolderIsOurs(const fs::path& path) {
  const json record = ParseJson(
      ReadWholeFile(path / kOutputRecordFile, kMaxModelFileBytes).value_or(""));
  return CheckHoldsOnly(
      record.contains("files") ? record["files"] : json::array(), path, "");
}

// For each file, its tensors in the order given. Wider types come first in
// the data, so that every tensor is aligned with no padding.
std::vector<std::vector<StoredTensor>> PlaceTensors(
    const std::vector<Tensor>& tensors, uint64_t part_bytes) {
  std::vector<std::vector<StoredTensor>> parts(1);
  uint64_t bytes = 0;
  for (const Tensor& tensor : tensors) {
    if (part_bytes > 0 && bytes > 0 &&
        bytes + tensor.served_bytes() > part_bytes) {
      parts.emplace_back();
      bytes = 0;
    }
    bytes += tensor.served_bytes();
    parts.back().push_back({tensor.name, tensor.served_dtype(), tensor.shape});
  }
  for (std::vector<StoredTensor>& part : parts) {
    uint64_t end = 0;
    for (uint64_t size : {8, 4, 2, 1}) {
      for (StoredTensor& tensor : part) {
        if (SizeOf(tensor.dtype) != size) continue;
        tensor.offset = std::exchange(end, end + tensor.bytes());
      }
    }
  }
  return parts;
}

}  // namespace

absl::Status CheckDestination(const Destination& destination) {
  const fs::path& path = destination.path;
  if (path.empty() || !RefusePickle(path.native(), "").ok()) {
    return Invalid("the output {} must be a .safetensors file or a folder",
                   Quoted(path.native()));
  }
  if (destination.part_bytes > 0 && !destination.is_folder())
    return Invalid("only a folder can have parts, and {} is a file",
                   Quoted(path.native()));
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
  ASSIGN_OR_RETURN(writer.saved_,
                   SavedModel::Of(definition->manifest, definition->layout));
  ASSIGN_OR_RETURN(writer.output_, StagedOutput::Create(destination.path));
  writer.destination_ = std::move(destination);
  writer.definition_ = std::move(definition);
  writer.step_ = step;
  RETURN_IF_ERROR(writer.CreateParts());
  return writer;
}

absl::Status CheckpointWriter::CreateParts() {
  const bool is_folder = destination_.is_folder();
  if (is_folder && mkdir(output_->path().c_str(), 0777) != 0) {
    return SystemError("cannot create", destination_.path.native());
  }
  // PEFT reads one file, and looks in it for each name of a tie.
  const bool is_adapter = IsAdapter(definition_->files);
  std::vector<Tensor> stored = saved_.manifest().tensors();
  for (size_t saved = 0, count = stored.size(); is_adapter && saved < count;
       ++saved) {
    const Tensor& original = saved_.manifest().tensors()[saved];
    for (const std::string& alias : original.aliases) {
      stored.emplace_back(original).name = alias;
      copied_.push_back(saved);
    }
  }
  const char* single = is_adapter ? kAdapterFile : kSingleFile;
  auto placed = PlaceTensors(
      stored, is_folder && !is_adapter ? destination_.part_bytes : 0);
  for (std::vector<StoredTensor>& tensors : placed) {
    Part part = {.name = placed.size() == 1
                             ? single
                             : fmt::format("model-{:05}-of-{:05}.safetensors",
                                           parts_.size() + 1, placed.size()),
                 .tensors = std::move(tensors)};
    ASSIGN_OR_RETURN(
        part.file,
        File::Create(is_folder ? output_->path() / part.name : output_->path(),
                     destination_.path));
    // The digest comes last, but its length is fixed.
    part.data_start = Header(part, {}).size();
    for (const StoredTensor& tensor : part.tensors)
      places_.push_back({parts_.size(), part.data_start + tensor.offset});
    parts_.push_back(std::move(part));
  }
  return absl::OkStatus();
}

std::string CheckpointWriter::Header(const Part& part,
                                     const Digest& model_digest) const {
  const Rounding& rounding = definition_->rounding;
  Metadata metadata = {
      {"format", "pt"},
      {kDigestKey, ToHex(model_digest)},
      {"unstick.mode", std::string(ModeName(rounding.mode))},
      {"unstick.redraw_every", std::to_string(rounding.redraw_every)},
      {"unstick.seed", std::to_string(rounding.seed)},
      {"unstick.step", std::to_string(step_)}};
  if (rounding.format == Format::kFp8) metadata["unstick.format"] = "fp8";
  std::vector<Tie> ties;
  for (const Tensor& tensor : saved_.manifest().tensors()) {
    if (tensor.aliases.empty()) continue;
    ties.emplace_back(tensor.aliases).push_back(tensor.name);
  }
  if (!ties.empty()) metadata[kTiesKey] = json(ties).dump();
  return SerializeHeader(part.tensors, metadata);
}

absl::Status CheckpointWriter::Write(size_t tensor, uint64_t offset,
                                     std::span<const std::byte> bytes) {
  const uint64_t size = SizeOf(saved_.run().tensors()[tensor].served_dtype());
  for (const Stretch& stretch :
       saved_.StretchesOf(tensor, {offset / size, bytes.size() / size})) {
    const Place& place = places_[stretch.saved];
    RETURN_IF_ERROR(parts_[place.part].file.Write(
        place.offset + stretch.in_saved * size,
        bytes.subspan(stretch.in_run * size - offset, stretch.count * size)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Digest>> CheckpointWriter::Digests() const {
  constexpr uint64_t kStep = uint64_t{1} << 18;
  std::vector<std::byte> buffer(8 * kStep);
  std::vector<Digest> digests;
  for (const Tensor& tensor : saved_.run().tensors()) {
    const uint64_t size = SizeOf(tensor.served_dtype());
    Digest digest;
    for (uint64_t at = 0; at < ElementCount(tensor.shape); at += kStep) {
      for (const Stretch& stretch :
           saved_.StretchesOf(digests.size(), {at, kStep})) {
        const Place& place = places_[stretch.saved];
        RETURN_IF_ERROR(parts_[place.part].file.Read(
            place.offset + stretch.in_saved * size,
            {buffer.data(), stretch.count * size}));
        const PassJob job = {.strip = {stretch.in_run, stretch.count},
                             .dtype = BitsOfSize(size),
                             .source = buffer.data()};
        digest.Add(cpu::SimdPass(job, {}).digest.value());
      }
    }
    digests.push_back(digest);
  }
  return digests;
}

absl::Status CheckpointWriter::Transpose(size_t saved) const {
  const Tensor& tensor = saved_.manifest().tensors()[saved];
  const auto& [part, start] = places_[saved];
  const uint64_t rows = tensor.shape.back();  // As it has been written.
  const uint64_t columns = tensor.shape.rbegin()[1];
  std::vector<std::byte> matrix(rows * columns * SizeOf(tensor.served_dtype()));
  for (uint64_t at = start; at < start + tensor.served_bytes();
       at += matrix.size()) {
    RETURN_IF_ERROR(parts_[part].file.Read(at, matrix));
    RETURN_IF_ERROR(
        parts_[part].file.Write(at, Transposed(matrix, rows, columns)));
  }
  return absl::OkStatus();
}

absl::Status CheckpointWriter::WriteCopies() const {
  constexpr uint64_t kStep = uint64_t{1} << 20;
  std::vector<std::byte> buffer(copied_.empty() ? 0 : kStep);
  const std::vector<Tensor>& tensors = saved_.manifest().tensors();
  for (size_t copy = 0; copy < copied_.size(); ++copy) {
    const Place& from = places_[copied_[copy]];
    const Place& to = places_[tensors.size() + copy];
    const uint64_t bytes = tensors[copied_[copy]].served_bytes();
    for (uint64_t at = 0; at < bytes; at += kStep) {
      const auto some = std::span(buffer).first(std::min(kStep, bytes - at));
      RETURN_IF_ERROR(parts_[from.part].file.Read(from.offset + at, some));
      RETURN_IF_ERROR(parts_[to.part].file.Write(to.offset + at, some));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckpointWriter::WriteFolderFiles(
    const Digest& model_digest) const {
  ModelFiles files = definition_->files;
  if (files.contains(kConfigFile)) {
    ASSIGN_OR_RETURN(
        files[kConfigFile],
        ConfigWithQuantization(ConfigAsServed(files[kConfigFile], saved_.run()),
                               saved_.manifest()));
  }
  const Rounding& rounding = definition_->rounding;
  json record = {{"format", 1},
                 {"seed", rounding.seed},
                 {"step", step_},
                 {"mode", ModeName(rounding.mode)},
                 {"redraw_every", rounding.redraw_every},
                 {"digest", ToHex(model_digest)},
                 {"files", json::array()}};
  if (rounding.format == Format::kFp8) record["served_format"] = "fp8";
  json index = {
      {"metadata", {{"total_size", saved_.manifest().served_bytes()}}}};
  for (const Part& part : parts_) {
    record["files"].push_back(part.name);
    for (const StoredTensor& tensor : part.tensors)
      index["weight_map"][tensor.name] = part.name;
  }
  if (parts_.size() > 1) files[kIndexFile] = index.dump(2) + "\n";
  record["files"].push_back(kOutputRecordFile);
  for (const auto& [name, content] : files) record["files"].push_back(name);
  files[kOutputRecordFile] = record.dump(2) + "\n";

  for (const auto& [name, content] : files) {
    std::error_code error;  // Creating the file reports it.
    fs::create_directory((output_->path() / name).parent_path(), error);
    ASSIGN_OR_RETURN(const File file, File::Create(output_->path() / name,
                                                   destination_.path / name));
    RETURN_IF_ERROR(file.Write(0, std::as_bytes(std::span(content))));
    RETURN_IF_ERROR(file.Sync());
  }
  return absl::OkStatus();
}

absl::Status CheckpointWriter::Commit(const Digest& model_digest) {
  for (size_t saved = 0; saved < saved_.tensors().size(); ++saved) {
    if (saved_.tensors()[saved].transposed) RETURN_IF_ERROR(Transpose(saved));
  }
  RETURN_IF_ERROR(WriteCopies());
  for (const Part& part : parts_) {
    const std::string header = Header(part, model_digest);
    RETURN_IF_ERROR(part.file.Write(0, std::as_bytes(std::span(header))));
    RETURN_IF_ERROR(part.file.Sync());
  }
  if (destination_.is_folder()) RETURN_IF_ERROR(WriteFolderFiles(model_digest));
  // Again, since writing may have taken minutes.
  RETURN_IF_ERROR(CheckDestination(destination_));
  return output_->Commit();
}

}  // namespace unstick
