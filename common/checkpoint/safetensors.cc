#include "checkpoint/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/text.h"
#include "model/layout.h"

namespace unstick {
namespace {

using nlohmann::json;

constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.
constexpr char kMetadataKey[] = "__metadata__";

std::optional<Shape> NumbersAt(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  Shape numbers;
  for (const json& number : *list) {
    if (!number.is_number_unsigned()) return std::nullopt;
    numbers.push_back(number.get<uint64_t>());
  }
  return numbers;
}

absl::StatusOr<StoredTensor> ParseEntry(const std::string& name,
                                        const json& entry) {
  const auto dtype_name = entry.find("dtype");
  std::optional<Shape> shape = NumbersAt(entry, "shape");
  const std::optional<Shape> range = NumbersAt(entry, "data_offsets");
  if (dtype_name == entry.end() || !dtype_name->is_string() || !shape ||
      !range || range->size() != 2 || (*range)[0] > (*range)[1]) {
    return Invalid("tensor {} lacks a valid dtype, shape or data_offsets",
                   Quoted(name));
  }
  const auto& text = dtype_name->get_ref<const std::string&>();
  const std::optional<Dtype> dtype = DtypeFromSafetensorsName(text);
  if (!dtype) {
    return Invalid("tensor {} has dtype {}, which is not supported",
                   Quoted(name), Quoted(text));
  }
  // The header counts 4-bit values; we, like PyTorch, count pairs.
  if (dtype == Dtype::kFloat4E2m1fnX2) {
    if (shape->empty() || shape->back() % 2 != 0) {
      return Invalid("tensor {} is F4, with an odd last dimension",
                     Quoted(name));
    }
    shape->back() /= 2;
  }
  RETURN_IF_ERROR(CheckShape(name, *shape));
  StoredTensor tensor = {name, *dtype, *std::move(shape), (*range)[0]};
  if (tensor.bytes() != (*range)[1] - (*range)[0]) {
    return Invalid(
        "tensor {} is {}, which takes {} bytes, but the header gives it {}",
        Quoted(name), FormatType(tensor.dtype, tensor.shape), tensor.bytes(),
        (*range)[1] - (*range)[0]);
  }
  return tensor;
}

absl::Status CheckCoverage(std::span<const StoredTensor> tensors,
                           uint64_t data_size) {
  uint64_t end = 0;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset != end) {
      return Invalid("the header {} the data of tensor {}",
                     tensor.offset < end ? "lets another tensor overlap"
                                         : "leaves a hole before",
                     Quoted(tensor.name));
    }
    end += tensor.bytes();
    if (end > data_size) {
      return Invalid(
          "the file is truncated: tensor {} ends at byte {} of the data, but "
          "there are only {}",
          Quoted(tensor.name), end, data_size);
    }
  }
  if (end == data_size) return absl::OkStatus();
  return Invalid("the header does not account for the last {} of the file",
                 Counted(data_size - end, "byte"));
}

absl::StatusOr<SafetensorsHeader> ReadUnnamedHeader(const File& file) {
  const uint64_t size = file.size_when_opened();
  std::string start(std::min<uint64_t>(size, 64), '\0');
  RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(start))));
  if (start.starts_with("version https://git-lfs")) {
    return Invalid(
        "this is a Git LFS pointer, not weights: run `git lfs pull`");
  }
  if (start.starts_with("GGUF")) {
    return Invalid("this is GGUF, not safetensors");
  }
  const bool opens_json = size > 8 && start[8] == '{';
  if (!opens_json) RETURN_IF_ERROR(RefusePickle(file.name(), start));
  if (size <= 8) {
    return Invalid("the file is truncated: {} cannot hold a safetensors header",
                   Counted(size, "byte"));
  }
  if (!opens_json) return Invalid("this is not a safetensors file");

  const auto length =
      LoadUnaligned<uint64_t>(reinterpret_cast<const std::byte*>(start.data()));
  if (length > size - 8) {
    return Invalid(
        "the file is truncated, or its header lies: it claims {} bytes of "
        "header in a file of {}",
        length, size);
  }
  if (length > kLargestHeader) {
    return Invalid("its header has {} bytes, above the format's limit", length);
  }
  std::string text(length, '\0');
  RETURN_IF_ERROR(file.Read(8, std::as_writable_bytes(std::span(text))));
  return ParseHeader(text, size - 8 - length);
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ParseHeader(std::string_view text,
                                              uint64_t data_size) {
  const json root = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!root.is_object()) return Invalid("the header is not a JSON object");
  SafetensorsHeader header;
  header.data_start = 8 + text.size();
  for (const auto& item : root.items()) {
    if (item.key() != kMetadataKey) {
      ASSIGN_OR_RETURN(header.tensors.emplace_back(),
                       ParseEntry(item.key(), item.value()));
      continue;
    }
    for (const auto& note : item.value().items()) {
      if (!note.value().is_string()) continue;
      header.metadata[note.key()] = note.value().get<std::string>();
    }
  }
  std::stable_sort(header.tensors.begin(), header.tensors.end(),
                   [](const StoredTensor& a, const StoredTensor& b) {
                     return std::pair(a.offset, a.bytes()) <
                            std::pair(b.offset, b.bytes());
                   });
  RETURN_IF_ERROR(CheckCoverage(header.tensors, data_size));
  return header;
}

absl::StatusOr<SafetensorsHeader> ReadHeader(const File& file) {
  absl::StatusOr<SafetensorsHeader> header = ReadUnnamedHeader(file);
  RETURN_IF_ERROR(WithContext(file.name(), header.status()));
  return header;
}

std::string SerializeHeader(std::span<const StoredTensor> tensors,
                            const Metadata& metadata) {
  json root = {{kMetadataKey, metadata}};
  for (const StoredTensor& tensor : tensors) {
    Shape shape = tensor.shape;
    if (tensor.dtype == Dtype::kFloat4E2m1fnX2 && !shape.empty()) {
      shape.back() *= 2;
    }
    root[tensor.name] = {
        {"dtype", SafetensorsName(tensor.dtype)},
        {"shape", shape},
        {"data_offsets", {tensor.offset, tensor.offset + tensor.bytes()}}};
  }
  std::string header = std::string(8, '\0') + root.dump();
  header.resize(RoundUp(header.size(), 64), ' ');
  StoreUnaligned<uint64_t>(header.size() - 8,
                           reinterpret_cast<std::byte*>(header.data()));
  return header;
}

absl::Status RefusePickle(std::string_view name, std::string_view first_bytes) {
  bool pickle = first_bytes.starts_with("PK\x03\x04") ||
                (first_bytes.size() > 1 && first_bytes[0] == '\x80' &&
                 first_bytes[1] >= 2 && first_bytes[1] <= 5);
  for (std::string_view ending : {".bin", ".pt", ".pth", ".ckpt", ".pkl"}) {
    pickle |= name.ends_with(ending);
  }
  if (!pickle) return absl::OkStatus();
  return Invalid(
      "this is a pickle checkpoint, which could run code when read: save it as "
      "safetensors first");
}

}  // namespace unstick
