#include "model/saved_model.h"

#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "model/ties.h"
#include "model/work_limits.h"

namespace unstick {
namespace {

using Part = SavedTensor::Part;

Shape WithoutOnes(Shape extents) {
  std::erase(extents, 1);
  return extents;
}

Box WholeBox(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

Shape PackedStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d-- > 1;)
    strides[d - 1] = strides[d] * shape[d];
  return strides;
}

SavedTensor Renamed(const std::string& tensor, const Shape& shape,
                    std::string name, std::vector<std::string> aliases) {
  return {std::move(name),
          std::move(aliases),
          shape,
          false,
          {{tensor, WholeBox(shape), WholeBox(shape)}}};
}

absl::Status CheckPart(const SavedTensor& saved, const Part& part,
                       const Tensor& source) {
  RETURN_IF_ERROR(
      CheckRegion({source.name, source.dtype, source.shape, part.source}));
  RETURN_IF_ERROR(
      CheckRegion({saved.name, source.dtype, saved.shape, part.target}));
  const bool reshapes =
      !saved.transposed && part.target.extent == saved.shape &&
      ElementCount(part.source.extent) == ElementCount(saved.shape);
  if (reshapes ||
      WithoutOnes(part.source.extent) == WithoutOnes(part.target.extent)) {
    return absl::OkStatus();
  }
  return Invalid("its box of {} has other extents than the place for it",
                 Quoted(source.name));
}

// Its entry in a manifest. The parts get canonical names.
absl::StatusOr<Tensor> Describe(SavedTensor& saved, const Manifest& run) {
  RETURN_IF_ERROR(CheckShape(saved.name, saved.shape));
  if (saved.transposed && saved.shape.size() < 2)
    return Invalid("only matrices can be transposed");
  const Tensor* first = nullptr;
  for (Part& part : saved.parts) {
    const std::optional<size_t> position = run.Find(part.tensor);
    if (!position) return Invalid("there is no tensor {}", Quoted(part.tensor));
    const Tensor& source = run.tensors()[*position];
    RETURN_IF_ERROR(CheckPart(saved, part, source));
    if (first == nullptr) first = &source;
    if (first->served_dtype() != source.served_dtype()) {
      return Invalid("{} and {} are served in different dtypes",
                     Quoted(first->name), Quoted(source.name));
    }
    if (first->exponent != source.exponent) {
      return Invalid("{} and {} have different fp8 exponents",
                     Quoted(first->name), Quoted(source.name));
    }
    part.tensor = source.name;
  }
  if (first == nullptr) return Invalid("it has no parts");
  std::sort(saved.aliases.begin(), saved.aliases.end());
  return Tensor{saved.name,     FinalShape(saved), first->dtype,
                first->rounded, saved.aliases,     first->rounds_to,
                first->exponent};
}

// Sorts them by `start`, and says whether they then fill `count` elements.
bool Fill(std::span<Stretch> stretches, uint64_t Stretch::*start,
          uint64_t count) {
  std::ranges::sort(stretches, {}, start);
  uint64_t end = 0;
  for (const Stretch& stretch : stretches) {
    if (stretch.*start != end) return false;
    end += stretch.count;
  }
  return end == count;
}

// The consecutive elements at each step through a box.
uint64_t WidthOf(const Shape& shape, const Box& box) {
  uint64_t width = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    width *= box.extent[d];
    if (box.extent[d] != shape[d]) break;
  }
  return width;
}

// The index in the whole tensor of a box's element.
uint64_t IndexOf(const Shape& shape, const Box& box, uint64_t element) {
  uint64_t index = 0;
  uint64_t stride = 1;
  for (size_t d = shape.size(); d-- > 0; stride *= shape[d]) {
    index += (box.offset[d] + element % box.extent[d]) * stride;
    element /= box.extent[d];
  }
  return index;
}

std::string WithInnerModules(std::string_view name) {
  std::string kept;
  for (size_t dot = name.find('.'); dot != std::string_view::npos;
       dot = name.find('.')) {
    const std::string_view part = name.substr(0, dot + 1);
    if (!WithoutWrappers(part).empty() || (part == "module." && !kept.empty()))
      kept += part;
    name.remove_prefix(part.size());
  }
  return kept += name;
}

}  // namespace

absl::StatusOr<SavedModel> SavedModel::Of(Manifest run,
                                          const CheckpointLayout& layout) {
  SavedModel model;
  model.tensors_ = layout;
  std::vector<Tensor> described;
  std::set<std::string> used;
  for (SavedTensor& saved : model.tensors_) {
    absl::StatusOr<Tensor> tensor = Describe(saved, run);
    RETURN_IF_ERROR(WithContext(
        "the checkpoint layout of " + Quoted(saved.name), tensor.status()));
    described.push_back(*std::move(tensor));
    for (const Part& part : saved.parts) used.insert(part.tensor);
  }
  for (const Tensor& tensor : run.tensors()) {
    if (used.contains(tensor.name)) continue;
    described.push_back(tensor);
    model.tensors_.push_back(
        Renamed(tensor.name, tensor.shape, tensor.name, tensor.aliases));
  }
  if (!layout.empty())
    RETURN_IF_ERROR(
        WithContext("the checkpoint layout", CheckTensors(described)));
  std::ranges::sort(model.tensors_, {}, &SavedTensor::name);
  model.manifest_ = Manifest(std::move(described));
  model.run_ = std::move(run);

  model.stretches_.resize(model.run_.tensors().size());
  uint64_t stretches = 0;
  for (size_t saved = 0; saved < model.tensors_.size(); ++saved) {
    RETURN_IF_ERROR(model.Trace(saved, stretches));
  }
  for (size_t position = 0; position < model.stretches_.size(); ++position) {
    const Tensor& tensor = model.run_.tensors()[position];
    if (Fill(model.stretches_[position], &Stretch::in_run,
             ElementCount(tensor.shape)))
      continue;
    return Invalid(
        "the checkpoint layout does not save each element of {} exactly once",
        Quoted(tensor.name));
  }
  return model;
}

absl::Status SavedModel::Trace(size_t saved, uint64_t& stretches) {
  const SavedTensor& tensor = tensors_[saved];
  std::vector<Stretch> all;
  for (const Part& part : tensor.parts) {
    const size_t source = SourceOf(part);
    const Shape& shape = run_.tensors()[source].shape;
    const uint64_t count = ElementCount(part.source.extent);
    if (count == 0) continue;
    // Of two such widths, one divides the other.
    const uint64_t width = std::min(WidthOf(shape, part.source),
                                    WidthOf(tensor.shape, part.target));
    RETURN_IF_ERROR(CheckCount(stretches += count / width,
                               "rows of a checkpoint layout", kMaxLayoutRows));
    for (uint64_t at = 0; at < count; at += width) {
      all.push_back({saved, IndexOf(tensor.shape, part.target, at),
                     IndexOf(shape, part.source, at), width});
      stretches_[source].push_back(all.back());
    }
  }
  if (Fill(all, &Stretch::in_saved, ElementCount(tensor.shape)))
    return absl::OkStatus();
  return Invalid(
      "the checkpoint layout does not fill each element of {} exactly once",
      Quoted(tensor.name));
}

size_t SavedModel::SourceOf(const Part& part) const {
  return run_.Find(part.tensor).value_or(0);
}

std::vector<Stretch> SavedModel::StretchesOf(size_t position,
                                             FlatRange range) const {
  const std::vector<Stretch>& all = stretches_[position];
  const uint64_t end = range.start + range.count;
  std::vector<Stretch> found;
  auto next = std::ranges::partition_point(all, [&](const Stretch& one) {
    return one.in_run + one.count <= range.start;
  });
  for (; next != all.end() && next->in_run < end; ++next) {
    const uint64_t first = std::max(range.start, next->in_run);
    found.push_back({next->saved, next->in_saved + first - next->in_run, first,
                     std::min(end, next->in_run + next->count) - first});
  }
  return found;
}

Shape FinalShape(const SavedTensor& tensor) {
  Shape shape = tensor.shape;
  if (tensor.transposed && shape.size() > 1)
    std::swap(shape.rbegin()[0], shape.rbegin()[1]);
  return shape;
}

PartPlace PlaceOf(const SavedTensor& tensor, const Part& part) {
  if (WithoutOnes(part.source.extent) != WithoutOnes(part.target.extent)) {
    return {0, PackedStrides(part.source.extent)};
  }
  Shape strides = PackedStrides(FinalShape(tensor));
  if (tensor.transposed) std::swap(strides.rbegin()[0], strides.rbegin()[1]);
  PartPlace place;
  for (size_t d = 0; d < strides.size(); ++d)
    place.start += part.target.offset[d] * strides[d];
  size_t d = 0;
  for (const uint64_t extent : part.source.extent) {
    while (extent != 1 && part.target.extent[d] == 1) ++d;
    place.strides.push_back(extent == 1 ? 1 : strides[d++]);
  }
  return place;
}

CheckpointLayout LayoutOfInnerModules(const Layout& checkpoint) {
  Ties ties;
  for (const Tie& tie : checkpoint.ties) ties.Add(tie);
  std::map<std::string, std::string> real_names;
  std::map<std::string, const Shape*> affected;
  for (const Shard& shard : checkpoint.shards) {
    if (shard.name.find(".module.") == std::string::npos) continue;
    const std::string plain = WithoutWrappers(shard.name);
    std::string real = WithInnerModules(shard.name);
    if (real == plain) continue;
    real_names[plain] = std::move(real);
    affected[ties.Canonical(plain)] = &shard.shape;
  }
  const auto real = [&](const std::string& name) {
    return real_names.contains(name) ? real_names[name] : name;
  };
  CheckpointLayout layout;
  for (const auto& [name, shape] : affected) {
    std::vector<std::string> aliases = ties.Aliases(name);
    for (std::string& alias : aliases) alias = real(alias);
    layout.push_back(Renamed(name, *shape, real(name), std::move(aliases)));
  }
  return layout;
}

}  // namespace unstick
