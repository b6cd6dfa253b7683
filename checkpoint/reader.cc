#include "checkpoint/reader.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/json.h"
#include "checkpoint/model_config.h"

namespace unstick {

namespace {

namespace fs = std::filesystem;

// Each is compared with all the others.
constexpr size_t kMaxPossibleHeads = 1024;

bool IsWeightOf(const std::string& name,
                std::initializer_list<std::string> modules) {
  return std::any_of(modules.begin(), modules.end(), [&](const auto& module) {
    return ("." + name).ends_with("." + module + ".weight");
  });
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const fs::path& path,
                                            std::vector<Tie> ties) {
  Folder folder;
  std::error_code error;
  if (fs::is_directory(path, error)) {
    ASSIGN_OR_RETURN(folder, ReadFolder(path));
  } else if (!fs::exists(path, error) && !error) {
    return Invalid("{} does not exist: give a local safetensors file or folder",
                   path.native());
  } else {
    folder.weight_files = {path};
  }
  Checkpoint checkpoint;
  checkpoint.files_ = std::move(folder.files);
  checkpoint.warnings_ = std::move(folder.warnings);
  checkpoint.layout_.ties = std::move(ties);
  for (const fs::path& file : folder.weight_files) {
    RETURN_IF_ERROR(checkpoint.AddFile(file));
  }
  RETURN_IF_ERROR(checkpoint.CheckIndex(folder.index));
  checkpoint.AddRecordedTies();
  RETURN_IF_ERROR(checkpoint.AddTiedHead());
  RETURN_IF_ERROR(WithContext(path.native(), CheckLayout(checkpoint.layout_)));
  return checkpoint;
}

absl::Status Checkpoint::AddFile(const fs::path& path) {
  ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(SafetensorsHeader header, ReadHeader(file));
  for (const StoredTensor& tensor : header.tensors) {
    const auto [entry, is_new] =
        shard_named_.emplace(tensor.name, places_.size());
    if (!is_new) {
      return Invalid("tensor {} is in both {} and {}", Quoted(tensor.name),
                     weight_files_[places_[entry->second].file].name(),
                     file.name());
    }
    layout_.shards.push_back(
        {tensor.name, tensor.dtype, tensor.shape, WholeTensor(tensor.shape)});
    places_.push_back(
        {weight_files_.size(), header.data_start + tensor.offset});
    bytes_ += tensor.bytes();
  }
  metadata_.merge(header.metadata);
  weight_files_.push_back(std::move(file));
  return absl::OkStatus();
}

absl::Status Checkpoint::CheckIndex(
    const std::map<std::string, std::string>& index) const {
  for (const auto& [name, file] : index) {
    if (shard_named_.contains(name)) continue;
    return Invalid("the index puts tensor {} in {}, which does not hold it",
                   Quoted(name), Quoted(file));
  }
  return absl::OkStatus();
}

void Checkpoint::AddRecordedTies() {
  for (const auto& [key, value] : metadata_) {
    // safetensors' save_model notes each name it drops, with the one it kept.
    if ((key.ends_with(".weight") || key.ends_with(".bias")) &&
        !shard_named_.contains(key) && shard_named_.contains(value)) {
      layout_.ties.push_back({key, value});
    }
    if (key != kTiesKey) continue;
    for (const auto& group : ParseJson(value)) {
      Tie& tie = layout_.ties.emplace_back();
      for (const auto& name : group) {
        if (name.is_string()) tie.push_back(name.get<std::string>());
      }
    }
  }
}

// Exports from FSDP hold a tied head as a second copy; others leave it out.
absl::Status Checkpoint::AddTiedHead() {
  const HeadTie tie = HeadTieOf(files_);
  if (tie == HeadTie::kNo) return absl::OkStatus();
  std::vector<size_t> distinct;
  for (const auto& [name, shard] : shard_named_) {
    if (!IsWeightOf(name,
                    {"embed_tokens", "wte", "shared", "word_embeddings",
                     "embeddings", "embed_in", "tok_embeddings", "lm_head",
                     "embed_out", "decoder", "proj_out", "vocab_projector"})) {
      continue;
    }
    bool equal = false;
    for (size_t i = 0; i < distinct.size() && !equal; ++i) {
      ASSIGN_OR_RETURN(equal, AreEqual(distinct[i], shard));
      if (equal) {
        layout_.ties.push_back({layout_.shards[distinct[i]].name, name});
      }
    }
    if (!equal) distinct.push_back(shard);
    if (distinct.size() > kMaxPossibleHeads) {
      return Invalid(
          "the tensors that are named like an embedding or a head are above "
          "the limit of {}: set tie_word_embeddings to false in config.json",
          kMaxPossibleHeads);
    }
  }
  if (tie != HeadTie::kLmHead || distinct.size() != 1) return absl::OkStatus();
  const std::string& only = layout_.shards[distinct[0]].name;
  if (IsWeightOf(only, {"embed_tokens", "wte"})) {
    layout_.ties.push_back({"lm_head.weight", only});
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Checkpoint::AreEqual(size_t a, size_t b) const {
  const Shard& shard = layout_.shards[a];
  if (shard.dtype != layout_.shards[b].dtype ||
      shard.shape != layout_.shards[b].shape) {
    return false;
  }
  constexpr uint64_t kStep = uint64_t{1} << 16;
  const uint64_t count = ElementCount(shard.shape);
  std::vector<std::byte> of_a(std::min(kStep, count) * SizeOf(shard.dtype));
  std::vector<std::byte> of_b(of_a.size());
  for (uint64_t at = 0; at < count && of_a == of_b; at += kStep) {
    const FlatRange part = {at, std::min(kStep, count - at)};
    RETURN_IF_ERROR(Read(a, part, of_a.data()));
    RETURN_IF_ERROR(Read(b, part, of_b.data()));
  }
  return of_a == of_b;
}

bool Checkpoint::IsStoredAt(const fs::path& path) const {
  return std::any_of(weight_files_.begin(), weight_files_.end(),
                     [&](const File& file) {
                       std::error_code error;
                       const fs::path stored = fs::absolute(file.name(), error);
                       return fs::equivalent(stored, path, error) ||
                              fs::equivalent(stored.parent_path(), path, error);
                     });
}

absl::Status Checkpoint::Read(size_t shard, FlatRange part,
                              std::byte* to) const {
  const File& file = weight_files_[places_[shard].file];
  const uint64_t size = SizeOf(layout_.shards[shard].dtype);
  RETURN_IF_ERROR(file.Read(places_[shard].offset + part.start * size,
                            {to, part.count * size}));
  return file.CheckUnchanged();
}

}  // namespace unstick
