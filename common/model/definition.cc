#include "model/definition.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "model/layout.h"

namespace unstick {

PassJob JobFor(const Tensor& tensor, uint64_t seed) {
  return {.dtype = tensor.dtype,
          .rounded = tensor.rounded,
          .key = TensorKey(tensor.name, seed),
          .fp8 = tensor.is_fp8(),
          .exponent = static_cast<int16_t>(tensor.exponent.value_or(0))};
}

Manifest::Manifest(std::vector<Tensor> tensors) : tensors_(std::move(tensors)) {
  std::sort(tensors_.begin(), tensors_.end(),
            [](const Tensor& a, const Tensor& b) { return a.name < b.name; });
  position_.reserve(tensors_.size());
  for (size_t i = 0; i < tensors_.size(); ++i) {
    position_[tensors_[i].name] = i;
    for (const std::string& alias : tensors_[i].aliases) position_[alias] = i;
    served_bytes_ += tensors_[i].served_bytes();
  }
}

std::optional<size_t> Manifest::Find(const std::string& name) const {
  const auto found = position_.find(name);
  if (found == position_.end()) return std::nullopt;
  return found->second;
}

std::vector<std::string> Differences(const Manifest& run,
                                     const Manifest& given) {
  std::vector<std::string> found;
  for (const Tensor& old : run.tensors()) {
    const std::optional<size_t> position = given.Find(old.name);
    if (!position) {
      found.push_back(fmt::format("tensor {} is missing", Quoted(old.name)));
      continue;
    }
    const Tensor& now = given.tensors()[*position];
    if (now.name != old.name) {
      found.push_back(fmt::format("tensor {} is now tied to {}",
                                  Quoted(old.name), Quoted(now.name)));
    } else if (now.dtype != old.dtype || now.shape != old.shape) {
      found.push_back(fmt::format("tensor {} is {}, not {}", Quoted(old.name),
                                  FormatType(now.dtype, now.shape),
                                  FormatType(old.dtype, old.shape)));
    } else if (now.rounded != old.rounded) {
      found.push_back(
          fmt::format("tensor {} is {}", Quoted(old.name),
                      now.rounded ? "rounded, not kept" : "kept, not rounded"));
    } else if (now.served_dtype() != old.served_dtype()) {
      found.push_back(fmt::format(
          "tensor {} is served as {}, not {}", Quoted(old.name),
          DtypeName(now.served_dtype()), DtypeName(old.served_dtype())));
    } else if (now.is_fp8() && now.exponent != old.exponent) {
      found.push_back(fmt::format("tensor {} has the exponent {}, not {}",
                                  Quoted(old.name), now.exponent.value_or(0),
                                  old.exponent.value_or(0)));
    }
  }
  for (const Tensor& now : given.tensors()) {
    if (!run.Find(now.name)) {
      found.push_back(fmt::format("tensor {} is new", Quoted(now.name)));
    }
  }
  return found;
}

Digest ModelDigest(const Manifest& manifest, std::span<const Digest> tensors) {
  std::string bytes;
  const auto add_number = [&](uint64_t number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof(number));
  };
  const auto add_text = [&](std::string_view text) {
    add_number(text.size());
    bytes += text;
  };
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = manifest.tensors()[i];
    add_text(tensor.name);
    add_text(DtypeName(tensor.served_dtype()));
    add_number(tensor.shape.size());
    for (uint64_t extent : tensor.shape) add_number(extent);
    add_number(tensors[i].low);
    add_number(tensors[i].high);
  }
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

}  // namespace unstick
