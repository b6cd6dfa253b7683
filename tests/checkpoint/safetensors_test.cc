#include "checkpoint/safetensors.h"

#include "checkpoint/model_config.h"
#include "tests/support/random.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

TEST(Safetensors, ADamagedHeaderIsRefusedOrStaysInsideTheData) {
  const std::vector<StoredTensor> tensors = {
      {"a", Dtype::kFloat32, {2, 3}, 0},
      {"b", Dtype::kBfloat16, {}, 24},
      {"c", Dtype::kInt8, {0, 5}, 26},
      {"d", Dtype::kFloat4E2m1fnX2, {2}, 26}};
  const std::string good = SerializeHeader(tensors, {{"k", "v"}}).substr(8);
  const auto parsed = ParseHeader(good, 28);
  ASSERT_OK(parsed);
  EXPECT_EQ(SerializeHeader(parsed->tensors, parsed->metadata).substr(8), good);

  const char* splices[] = {
      "-", "0",  "9", ".5",   "e9",  "18446744073709551615", "[", "]", "{",
      "}", "\"", ",", "null", "\xff"};
  int refused = 0;
  for (uint64_t seed = 0; seed < 20'000; ++seed) {
    Random random(seed);
    std::string text = good;
    text.replace(random.Between(0, text.size() - 1), random.Between(0, 2),
                 splices[random.Between(0, std::size(splices) - 1)]);
    const auto header = ParseHeader(text, 28);
    refused += header.ok() ? 0 : 1;
    if (!header.ok()) continue;
    uint64_t end = 0;
    for (const StoredTensor& tensor : header->tensors) {
      ASSERT_EQ(tensor.offset, end) << text;
      end += tensor.bytes();
    }
    ASSERT_EQ(end, 28) << text;
  }
  EXPECT_GT(refused, 10'000);
}

Tensor RoundedTo(Dtype dtype) {
  return {.name = "w", .shape = {1}, .rounded = true, .rounds_to = dtype};
}

TEST(ModelConfig, OnlyTheModelsDtypeChanges) {
  EXPECT_EQ(
      ConfigAsServed(
          R"({"x": Infinity, "torch_dtype" :"float32", "note": "dtype",
      "router_dtype": "float32", "text": {"dtype": "float32"}, "v": {"dtype": "float16"}})",
          Manifest({RoundedTo(Dtype::kBfloat16), {"v", {1}, Dtype::kFloat16}})),
      R"({"x": Infinity, "torch_dtype" :"bfloat16", "note": "dtype",
      "router_dtype": "float32", "text": {"dtype": "bfloat16"}, "v": {"dtype": "float16"}})");
}

TEST(ModelConfig, ADtypeThatFewerWeightsHaveGivesWayToTheServedOne) {
  const std::string bf16 = R"({"dtype": "bfloat16"})";
  const std::string fp16 = R"({"dtype": "float16"})";
  const Tensor bare = {"b", {1}, Dtype::kBfloat16};
  const Tensor half = RoundedTo(Dtype::kFloat16);
  EXPECT_EQ(ConfigAsServed(bf16, Manifest({half})), fp16);
  EXPECT_EQ(ConfigAsServed(fp16, Manifest({RoundedTo(bare.dtype)})), bf16);
  EXPECT_EQ(ConfigAsServed(bf16, Manifest({half, bare})), bf16);
  EXPECT_EQ(ConfigAsServed(fp16, Manifest({bare})), fp16);
  Tensor large = half;
  large.shape = {2};
  EXPECT_EQ(ConfigAsServed(bf16, Manifest({large, bare})), fp16);
}

TEST(ModelConfig, SaysWhetherTheHeadIsTied) {
  const auto tie = [](const std::string& config) {
    return HeadTieOf({{"config.json", config}});
  };
  EXPECT_EQ(tie(R"({"architectures": ["GPT2LMHeadModel"], "x": -Infinity})"),
            HeadTie::kLmHead);
  EXPECT_EQ(
      tie(R"({"architectures": ["AForCausalLM"], "tie_word_embeddings": false})"),
      HeadTie::kNo);
  EXPECT_EQ(
      tie(R"({"architectures": ["T5Model"], "tie_word_embeddings": true})"),
      HeadTie::kIfEqual);
  EXPECT_EQ(tie("not JSON"), HeadTie::kNo);
  // Copying such a value would overflow the stack.
  const std::string deep =
      std::string(1 << 20, '[') + std::string(1 << 20, ']');
  EXPECT_EQ(tie(R"({"architectures": )" + deep + "}"), HeadTie::kNo);
  EXPECT_EQ(tie(R"({"x": "\\\")" + deep + "\"}"), HeadTie::kIfEqual);
}

}  // namespace
}  // namespace unstick::testing
