#include "figures/parts.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

namespace unstick {
namespace {

bool IsNumber(std::string_view part) {
  return !part.empty() && std::ranges::all_of(part, absl::ascii_isdigit);
}

// Sorts as the name does, except that a shorter number comes first.
using NaturalKey = std::vector<std::pair<size_t, std::string>>;

NaturalKey KeyOf(const std::string& name) {
  NaturalKey key;
  const std::vector<std::string> parts = absl::StrSplit(name, '.');
  key.reserve(parts.size());
  for (const std::string& part : parts) {
    key.emplace_back(IsNumber(part) ? part.size() : 0, part);
  }
  return key;
}

v1::Part PartOf(const std::string& name, const StickingTotal& total) {
  v1::Part part;
  part.set_name(name);
  *part.mutable_sticking() = total.Figures();
  return part;
}

// Chance alone makes a small tensor's `update_delivered` look bad, so this is
// the most that it can plausibly be.
std::tuple<double, double> Merit(const v1::Sticking& figures) {
  if (!figures.has_update_delivered()) return {INFINITY, 0};
  return {std::min(1.0, figures.update_delivered() +
                            2 * figures.update_delivered_stderr()),
          -figures.stuck()};
}

}  // namespace

std::string LayerOf(std::string_view tensor) {
  size_t start = 0;
  for (size_t dot = 0; (dot = tensor.find('.', start)) != tensor.npos;
       start = dot + 1) {
    if (IsNumber(tensor.substr(start, dot - start))) {
      return std::string(tensor.substr(0, dot));
    }
  }
  if (start <= 1 || IsNumber(tensor.substr(start))) return std::string(tensor);
  return std::string(tensor.substr(0, start - 1));
}

bool NameBefore(std::string_view a, std::string_view b) {
  return KeyOf(std::string(a)) < KeyOf(std::string(b));
}

std::vector<v1::Part> ByLayer(std::span<const NamedSums> tensors) {
  std::map<NaturalKey, std::pair<std::string, StickingTotal>> layers;
  for (const NamedSums& tensor : tensors) {
    const std::string layer = LayerOf(tensor.name);
    auto& [name, total] = layers[KeyOf(layer)];
    name = layer;
    total.Add(tensor.sums);
  }
  std::vector<v1::Part> parts;
  parts.reserve(layers.size());
  for (const auto& [key, layer] : layers) {
    parts.push_back(PartOf(layer.first, layer.second));
  }
  return parts;
}

void KeepWorst(std::vector<v1::Part>& parts, size_t count) {
  std::ranges::stable_sort(
      parts, {}, [](const v1::Part& part) { return Merit(part.sticking()); });
  if (count > 0 && count < parts.size()) parts.resize(count);
}

std::vector<v1::Part> WorstTensors(std::span<const NamedSums> tensors,
                                   size_t count) {
  std::vector<v1::Part> parts;
  parts.reserve(tensors.size());
  for (const NamedSums& tensor : tensors) {
    StickingTotal total;
    total.Add(tensor.sums);
    parts.push_back(PartOf(tensor.name, total));
  }
  KeepWorst(parts, count);
  return parts;
}

}  // namespace unstick
