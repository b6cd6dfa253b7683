#include "checkpoint/reader.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/json.h"
#include "checkpoint/model_config.h"
#include "checkpoint/transpose.h"
#include "kernels/core/reference.h"
#include "model/fp8.h"
#include "model/names.h"
#include "model/ties.h"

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
                                            std::vector<Tie> ties, Record use) {
  Checkpoint checkpoint;
  Folder folder;
  std::error_code error;
  checkpoint.is_folder_ = fs::is_directory(path, error);
  if (checkpoint.is_folder_) {
    ASSIGN_OR_RETURN(folder, ReadFolder(path));
    RETURN_IF_ERROR(WithContext(path.native(), CheckConfig(folder.files)));
    if (use == Record::kFollow) {
      ASSIGN_OR_RETURN(checkpoint.record_, ReadRecord(path));
    }
  } else if (!fs::exists(path, error) && !error) {
    return Invalid("{} does not exist: give a local safetensors file or folder",
                   path.native());
  } else {
    folder.weight_files = {path};
  }
  checkpoint.files_ = std::move(folder.files);
  checkpoint.warnings_ = std::move(folder.warnings);
  checkpoint.layout_.ties = std::move(ties);
  for (const fs::path& file : folder.weight_files) {
    RETURN_IF_ERROR(checkpoint.AddFile(file, folder.index));
  }
  RETURN_IF_ERROR(checkpoint.CheckIndex(folder.index));
  if (const std::optional<RoundingRecord>& record = checkpoint.record_) {
    if (const absl::Status followed = checkpoint.FollowRecord(*record);
        !followed.ok()) {
      return Invalid(
          "{} is not the record of the weights beside it: {}. {}",
          (path / kRoundingRecordFile).native(), MessageOf(followed),
          checkpoint.files_.contains(kAdapterConfigFile)
              ? "If this adapter was served merged, resume from it and call "
                "save_pretrained. Otherwise record it again"
              : "Record them again, or remove it");
    }
    return checkpoint;
  }
  checkpoint.AddRecordedTies();
  RETURN_IF_ERROR(checkpoint.AddTiedHead());
  RETURN_IF_ERROR(WithContext(path.native(), CheckLayout(checkpoint.layout_)));
  if (CheckpointLayout inner = LayoutOfInnerModules(checkpoint.layout_);
      !inner.empty()) {
    checkpoint.saved_as_ = std::move(inner);
  }
  return checkpoint;
}

absl::Status Checkpoint::AddFile(const fs::path& path, const Index& index) {
  ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(SafetensorsHeader header, ReadHeader(file));
  for (const StoredTensor& tensor : header.tensors) {
    const auto indexed = index.find(tensor.name);
    if (indexed != index.end() && indexed->second != path.filename()) continue;
    const auto [entry, is_new] =
        stored_named_.emplace(tensor.name, stored_.size());
    if (!is_new) {
      return Invalid("tensor {} is in both {} and {}", Quoted(tensor.name),
                     weight_files_[stored_[entry->second].file].name(),
                     file.name());
    }
    layout_.shards.push_back(
        {tensor.name, tensor.dtype, tensor.shape, WholeTensor(tensor.shape)});
    stored_.push_back({layout_.shards.back(), weight_files_.size(),
                       header.data_start + tensor.offset});
    bytes_ += tensor.bytes();
  }
  metadata_.merge(header.metadata);
  weight_files_.push_back(std::move(file));
  return absl::OkStatus();
}

absl::Status Checkpoint::CheckIndex(const Index& index) const {
  for (const auto& [name, file] : index) {
    if (stored_named_.contains(name)) continue;
    return Invalid("the index puts tensor {} in {}, which does not hold it",
                   Quoted(name), Quoted(file));
  }
  return absl::OkStatus();
}

absl::Status Checkpoint::FollowRecord(const RoundingRecord& record) {
  saved_as_ = record.layout;
  layout_.ties.insert(layout_.ties.end(), record.ties.begin(),
                      record.ties.end());
  const std::vector<Shard> stored = layout_.shards;
  // Transformers saves some experts without turning them back, and a state dict
  // has the run's own tensors. Where shapes cannot tell, the samples do.
  CheckpointLayout unturned = record.layout;
  for (SavedTensor& saved : unturned) saved.transposed = false;
  absl::Status first;
  for (const CheckpointLayout& form :
       {record.layout, unturned, CheckpointLayout()}) {
    const auto is_stored = [&](const SavedTensor& saved) {
      const auto found = stored_named_.find(saved.name);
      return found != stored_named_.end() &&
             stored_[found->second].tensor.shape == FinalShape(saved);
    };
    if (!std::ranges::all_of(form, is_stored)) continue;
    layout_.shards = stored;
    RETURN_IF_ERROR(UndoLayout(form));
    RETURN_IF_ERROR(CheckLayout(layout_));
    const absl::Status agrees = CheckSamples(record);
    if (agrees.ok()) return agrees;
    first.Update(agrees);
  }
  return first;
}

absl::Status Checkpoint::UndoLayout(const CheckpointLayout& layout) {
  std::map<std::string, Tensor> sources;
  std::set<std::string> replaced;
  for (const SavedTensor& saved : layout) {
    replaced.insert(saved.name);
    replaced.insert(saved.aliases.begin(), saved.aliases.end());
    for (const auto& [name, box, target] : saved.parts) {
      // The parts fill a tensor, so they reach its end.
      Tensor& source = sources[name];
      source.name = name;
      source.dtype = stored_[stored_named_.at(saved.name)].tensor.dtype;
      source.shape.resize(std::min(box.offset.size(), box.extent.size()));
      for (size_t d = 0; d < source.shape.size(); ++d)
        source.shape[d] =
            std::max(source.shape[d], box.offset[d] + box.extent[d]);
    }
  }
  std::erase_if(layout_.shards, [&](const Shard& shard) {
    return replaced.contains(shard.name);
  });
  std::vector<Tensor> tensors;
  for (auto& [name, source] : sources) {
    RETURN_IF_ERROR(CheckShape(name, source.shape));
    if (stored_named_.contains(name) && !replaced.contains(name)) {
      return Invalid("tensor {} is there both by itself and in parts",
                     Quoted(name));
    }
    layout_.shards.push_back(
        {name, source.dtype, source.shape, WholeTensor(source.shape)});
    tensors.push_back(std::move(source));
  }
  ASSIGN_OR_RETURN(undone_,
                   SavedModel::Of(Manifest(std::move(tensors)), layout));
  for (const Tensor& saved : undone_.manifest().tensors()) {
    if (stored_[stored_named_.at(saved.name)].tensor.dtype == saved.dtype)
      continue;
    return Invalid(
        "tensor {} has another dtype than those that it is fused with",
        Quoted(saved.name));
  }
  return absl::OkStatus();
}

absl::Status Checkpoint::CheckSamples(const RoundingRecord& record) {
  constexpr uint64_t kLongestSample = 4096;
  Ties ties;
  for (const Tie& tie : layout_.ties) ties.Add(tie);
  std::map<std::string, size_t> shard_of;
  for (size_t i = 0; i < layout_.shards.size(); ++i)
    shard_of[ties.Canonical(layout_.shards[i].name)] = i;
  std::vector<std::string> absent;
  for (const auto& [name, range, digest] : record.samples) {
    const auto found = shard_of.find(ties.Canonical(name));
    if (found == shard_of.end()) {
      absent.push_back(Quoted(name));
      continue;
    }
    Shard shard = layout_.shards[found->second];
    shard.region = range;
    RETURN_IF_ERROR(CheckRegion(shard));
    const Strip strip = {range.start, std::min(range.count, kLongestSample)};
    std::vector<std::byte> values(strip.length * SizeOf(shard.dtype));
    RETURN_IF_ERROR(
        Read(found->second, {strip.first, strip.length}, values.data()));
    const PassJob job = {.strip = strip,
                         .dtype = BitsOfSize(SizeOf(shard.dtype)),
                         .source = values.data()};
    if (ToHex(ReferencePass(job, {}).digest) == digest) continue;
    return Invalid("tensor {}, which is {} here, had other values at step {}",
                   Quoted(name), DtypeName(shard.dtype), record.step);
  }
  // Transformers leaves out the few that it can compute again.
  if (2 * absent.size() >= record.samples.size())
    return Invalid("they lack {}", JoinSome(absent));
  if (!absent.empty())
    warnings_.push_back(
        "the checkpoint lacks some of the tensors that were served: " +
        JoinSome(absent));
  return absl::OkStatus();
}

void Checkpoint::AddRecordedTies() {
  for (const auto& [key, value] : metadata_) {
    // safetensors' save_model notes each name it drops, with the one it kept.
    if ((key.ends_with(".weight") || key.ends_with(".bias")) &&
        !stored_named_.contains(key) && stored_named_.contains(value)) {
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
  for (const auto& [name, shard] : stored_named_) {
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

const Checkpoint::Stored* Checkpoint::ScaleOf(const Shard& weight) const {
  if (weight.dtype != Dtype::kFloat8E4m3fn) return nullptr;
  const auto found = stored_named_.find(weight.name + kScaleSuffix);
  return found != stored_named_.end() ? &stored_[found->second] : nullptr;
}

bool Checkpoint::IsBlockFp8() const {
  return std::ranges::any_of(stored_, [&](const Stored& stored) {
    return ScaleOf(stored.tensor) != nullptr;
  });
}

absl::Status Checkpoint::WidenToMasters() {
  block_ = QuantizationOf(files_).block;
  std::set<std::string> scales;
  for (Shard& shard : layout_.shards) {
    if (const Stored* scale = ScaleOf(shard)) {
      RETURN_IF_ERROR(CheckScale(shard, scale->tensor, block_));
      scales.insert(scale->tensor.name);
    } else if (!IsWidenable(shard.dtype) || SizeOf(shard.dtype) == 1) {
      continue;
    }
    shard.dtype = Dtype::kFloat32;
  }
  std::erase_if(layout_.shards, [&](const Shard& shard) {
    return scales.contains(shard.name);
  });
  bytes_ = 0;
  for (const Shard& shard : layout_.shards) {
    bytes_ += ElementCount(shard.shape) * SizeOf(shard.dtype);
  }
  is_widened_ = true;
  return absl::OkStatus();
}

Dtype Checkpoint::StoredDtype(const Shard& shard) const {
  return is_widened_ ? stored_[stored_named_.at(shard.name)].tensor.dtype
                     : shard.dtype;
}

absl::Status Checkpoint::ReadWidened(const Stored& stored, uint64_t first,
                                     std::span<float> to) const {
  std::vector<std::byte> bits(to.size() * SizeOf(stored.tensor.dtype));
  RETURN_IF_ERROR(ReadStored(stored, {first, to.size()}, bits.data()));
  Widen(stored.tensor.dtype, bits.data(), to);
  return absl::OkStatus();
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
  const Shard& wanted = layout_.shards[shard];
  const std::optional<size_t> source = undone_.run().Find(wanted.name);
  if (!source) {
    const Stored& stored = stored_[stored_named_.at(wanted.name)];
    if (stored.tensor.dtype == wanted.dtype)
      return ReadStored(stored, part, to);
    std::vector<float> values(part.count);
    RETURN_IF_ERROR(ReadWidened(stored, part.start, values));
    if (const Stored* scale = ScaleOf(stored.tensor)) {
      std::vector<float> scales(ElementCount(scale->tensor.shape));
      RETURN_IF_ERROR(ReadWidened(*scale, 0, scales));
      ApplyScales(wanted.shape, block_, scales, part.start, values);
    }
    std::ranges::copy(std::as_bytes(std::span(values)), to);
    return absl::OkStatus();
  }
  for (const Stretch& stretch : undone_.StretchesOf(*source, part)) {
    const SavedTensor& saved = undone_.tensors()[stretch.saved];
    const Stored& stored = stored_[stored_named_.at(saved.name)];
    const FlatRange range = {stretch.in_saved, stretch.count};
    RETURN_IF_ERROR(saved.transposed ? ReadTransposed(stored, range, to)
                                     : ReadStored(stored, range, to));
    to += stretch.count * SizeOf(wanted.dtype);
  }
  return absl::OkStatus();
}

absl::Status Checkpoint::ReadStored(const Stored& stored, FlatRange part,
                                    std::byte* to) const {
  const File& file = weight_files_[stored.file];
  const uint64_t size = SizeOf(stored.tensor.dtype);
  RETURN_IF_ERROR(
      file.Read(stored.offset + part.start * size, {to, part.count * size}));
  return file.CheckUnchanged();
}

absl::Status Checkpoint::ReadTransposed(const Stored& stored, FlatRange part,
                                        std::byte* to) const {
  const uint64_t size = SizeOf(stored.tensor.dtype);
  const uint64_t rows = stored.tensor.shape.rbegin()[1];
  const uint64_t each = rows * stored.tensor.shape.back();
  for (uint64_t at = part.start, end = at + part.count; at < end;) {
    if (matrix_.of != &stored || matrix_.number != at / each) {
      std::vector<std::byte> bytes(each * size);
      RETURN_IF_ERROR(
          ReadStored(stored, {at / each * each, each}, bytes.data()));
      matrix_ = {&stored, at / each, Transposed(bytes, rows, each / rows)};
    }
    const uint64_t count = std::min(end - at, each - at % each);
    std::memcpy(to, &matrix_.bytes[at % each * size], count * size);
    to += count * size;
    at += count;
  }
  return absl::OkStatus();
}

}  // namespace unstick
