// A folder of three parts: a safetensors file, its config and its index.
#include "checkpoint/safetensors.h"

#include <fstream>

#include "base/text.h"
#include "checkpoint/model_config.h"
#include "checkpoint/reader.h"
#include "model/shard_plan.h"
#include "tests/fuzz/target.h"

namespace unstick::fuzz::safetensors {
namespace {

namespace fs = std::filesystem;

class Scratch {
 public:
  Scratch() { fs::create_directory(path_); }
  ~Scratch() {
    std::error_code error;
    fs::remove_all(path_, error);
  }

  const fs::path& path() const { return path_; }

  // An empty file is left out.
  void Put(const char* name, const std::string& content) const {
    fs::remove(path_ / name);
    if (!content.empty()) std::ofstream(path_ / name) << content;
  }

 private:
  const fs::path path_ =
      fs::temp_directory_path() / ("unstick-fuzz-" + RandomId());
};

std::string FileOf(std::vector<StoredTensor> tensors,
                   const Metadata& metadata) {
  uint64_t end = 0;
  for (StoredTensor& tensor : tensors) {
    tensor.offset = std::exchange(end, end + tensor.bytes());
  }
  return SerializeHeader(tensors, metadata) + std::string(end, '?');
}

std::vector<std::string> Seeds() {
  const StoredTensor embedding = {"m.wte.weight", Dtype::kFloat32, {2, 3}};
  const std::string config =
      R"({"architectures": ["AForCausalLM"], "dtype": "float32", "x": NaN,)"
      R"( "tie_word_embeddings": true})";
  return {
      FileOf({{"a", Dtype::kBfloat16, {}},
              {"b", Dtype::kInt8, {0, 5}},
              {"c", Dtype::kFloat4E2m1fnX2, {1, 2}}},
             {{"format", "pt"}}),
      FileOf({embedding}, {{kTiesKey, R"([["m.wte.weight", "module.z"]])"},
                           {"head.weight", "m.wte.weight"}}),
      JoinParts({FileOf({embedding}, {}), config}),
      JoinParts(
          {FileOf({embedding, {"lm_head.weight", Dtype::kFloat32, {2, 3}}}, {}),
           config,
           R"({"weight_map": {"m.wte.weight": "model.safetensors"}})"})};
}

// The tensors, in their order, are all that follows the header.
void CheckData(const Checkpoint& checkpoint, const std::string& file) {
  std::string data;
  const std::vector<Shard>& shards = checkpoint.layout().shards;
  for (size_t i = 0; i < shards.size(); ++i) {
    const uint64_t count = ElementCount(shards[i].shape);
    std::vector<std::byte> bytes(count * SizeOf(shards[i].dtype));
    REQUIRE(checkpoint.Read(i, {0, count}, bytes.data()).ok());
    data.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  REQUIRE(data == file.substr(8 + Input(file).Take<uint64_t>()));
  REQUIRE(data.size() == checkpoint.bytes());
}

// What is read can be written, and reads the same again.
void CheckHeader(std::string_view text, uint64_t data_size) {
  const auto header = ParseHeader(text, data_size);
  if (IsRefused(header)) return;
  const std::string written =
      SerializeHeader(header->tensors, header->metadata);
  const auto again = ParseHeader(written.substr(8), data_size);
  REQUIRE(again.ok());
  REQUIRE(SerializeHeader(again->tensors, again->metadata) == written);
}

bool Run(std::string_view bytes) {
  static const Scratch scratch;
  Input input(bytes);
  std::string file = input.Part();
  // Few changes to the JSON would keep its length, so that is usually mended.
  const size_t brace = file.rfind('}');
  if (file.size() > 8 && file[7] == 0 && brace != file.npos && brace >= 8) {
    const size_t end =
        std::min(file.find_first_not_of(' ', brace + 1), file.size());
    file.replace(0, 8, Pack(uint64_t{end - 8}));
    CheckHeader(file.substr(8, end - 8), file.size() - end);
  }
  scratch.Put("model.safetensors", file);
  scratch.Put("config.json", input.Part());
  scratch.Put("model.safetensors.index.json", input.Part());

  const auto checkpoint = Checkpoint::Open(scratch.path());
  if (IsRefused(checkpoint)) return false;
  if (checkpoint->IsStoredAt(scratch.path() / "model.safetensors")) {
    CheckData(*checkpoint, file);
  }
  const Settings settings = {.files = checkpoint->files()};
  const Declaration declaration = {&settings, &checkpoint->layout()};
  const auto plan = PlanShards({&declaration, 1}, nullptr);
  if (IsRefused(plan)) return false;
  for (const auto& [name, content] : settings.files) {
    const Manifest& manifest = plan->definition->manifest;
    const std::string served = ConfigAsServed(content, manifest);
    REQUIRE(ConfigAsServed(served, manifest) == served);
  }
  return true;
}

const bool registered = Register({"safetensors", Seeds, Run});

}  // namespace
}  // namespace unstick::fuzz::safetensors
