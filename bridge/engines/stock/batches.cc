#include "bridge/engines/stock/batches.h"

#include <algorithm>
#include <utility>

#include "bridge/engines/stock/recipes.h"

namespace unstick {
namespace {

using Command = v1::EngineLinkCommand;

constexpr int kBatchRecipes = 512;

Command::Tensor ToCommand(const SavedModel& model, size_t position,
                          size_t copies) {
  const Tensor& tensor = model.manifest().tensors()[position];
  Command::Tensor message;
  message.set_name(tensor.name);
  message.set_dtype(static_cast<int>(tensor.served_dtype()));
  message.mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  message.set_copies(copies);
  const SavedTensor& saved = model.tensors()[position];
  for (const SavedTensor::Part& part : saved.parts) {
    const Shape& shape = model.run().tensors()[model.SourceOf(part)].shape;
    const PartPlace place = PlaceOf(saved, part);
    Command::Part& added = *message.add_parts();
    added.set_tensor(part.tensor);
    added.mutable_shape()->Assign(shape.begin(), shape.end());
    added.mutable_offset()->Assign(part.source.offset.begin(),
                                   part.source.offset.end());
    added.mutable_extent()->Assign(part.source.extent.begin(),
                                   part.source.extent.end());
    added.set_start(place.start);
    added.mutable_strides()->Assign(place.strides.begin(), place.strides.end());
  }
  return message;
}

// Adds a parameter's recipes, each once however many ranks it stands for.
void AddRecipes(HashBatch& batch, const std::string& name,
                const Parameter& parameter, uint32_t ranks,
                const SavedModel& model) {
  const Manifest& manifest = model.manifest();
  std::vector<uint32_t> places;
  for (size_t source : parameter.sources) {
    const Tensor& tensor = manifest.tensors()[source];
    const auto& listed = batch.hash.tensors();
    const auto place = std::find_if(
        listed.begin(), listed.end(),
        [&](const auto& one) { return one.name() == tensor.name; });
    places.push_back(place - listed.begin());
    if (place == listed.end())
      *batch.hash.add_tensors() = ToCommand(model, source, 0);
  }
  std::map<std::string, int> known;
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    for (Command::Recipe& recipe :
         RecipesOf(parameter, manifest, rank, ranks)) {
      for (Command::Rows& rows : *recipe.mutable_parts()) {
        rows.set_tensor(places[rows.tensor()]);
      }
      const auto [entry, is_new] =
          known.emplace(recipe.SerializeAsString(), batch.hash.recipes_size());
      if (is_new) *batch.hash.add_recipes() = std::move(recipe);
      batch.uses.push_back({name, rank, entry->second});
    }
  }
}

}  // namespace

std::vector<SendBatch> SendBatches(const std::map<std::string, size_t>& sent,
                                   const SavedModel& model) {
  const Manifest& manifest = model.manifest();
  std::map<size_t, std::vector<std::string>> names_at;
  for (const auto& [name, position] : sent) names_at[position].push_back(name);
  std::vector<SendBatch> batches;
  uint64_t bytes = 0;
  for (const auto& [position, names] : names_at) {
    const Tensor& tensor = manifest.tensors()[position];
    // SGLang allocates for all that a call announces.
    const uint64_t more = tensor.served_bytes() * names.size();
    if (batches.empty() || bytes + more > kBatchBytes ||
        batches.back().stage.tensors_size() == kBatchTensors) {
      batches.emplace_back();
      bytes = 0;
    }
    bytes += more;
    *batches.back().stage.add_tensors() =
        ToCommand(model, position, names.size());
    for (const std::string& name : names) {
      batches.back().announced.push_back({name, &tensor});
    }
  }
  return batches;
}

std::vector<HashBatch> HashBatches(const Assignment& assignment,
                                   const Readings& readings,
                                   const SavedModel& model) {
  const Manifest& manifest = model.manifest();
  uint32_t ranks = 1;
  for (const auto& [name, reading] : readings) {
    for (const auto& [worker, checksum] : reading) {
      ranks = std::max(ranks, worker.tensor_rank + 1);
    }
  }
  std::vector<HashBatch> batches;
  uint64_t bytes = 0;
  for (const auto& [name, parameter] : assignment.parameters) {
    if (parameter.sources.empty()) continue;
    uint64_t more = 0;
    for (size_t source : parameter.sources) {
      more += manifest.tensors()[source].served_bytes();
    }
    if (batches.empty() || bytes + more > kBatchBytes ||
        batches.back().hash.tensors_size() >= kBatchTensors ||
        batches.back().hash.recipes_size() >= kBatchRecipes) {
      batches.emplace_back();
      bytes = 0;
    }
    bytes += more;
    AddRecipes(batches.back(), name, parameter, ranks, model);
  }
  return batches;
}

}  // namespace unstick
