// The pure rules of the nccl route.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "bridge/engines/stock/batches.h"
#include "bridge/engines/stock/evidence.h"
#include "bridge/engines/stock/recipes.h"
#include "bridge/engines/stock/store_protocol.h"
#include "clients/engine_link/checksums.h"

namespace unstick {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Names = std::vector<std::string>;

std::string Number(uint64_t number) {
  return {reinterpret_cast<char*>(&number), 8};
}
std::string Text(const std::string& text) { return Number(text.size()) + text; }
std::string Hello() { return {"\x00\xCE\xF7\x85\x3C", 5}; }

TEST(StoreSession, AnswersAlikeHoweverTheBytesAreCut) {
  const std::string asked = Hello() + "\x0Dping" + "\x04" + Text("n") +
                            Number(7) + "\x06" + Number(1) + Text("k") +
                            "\x03" + Text("k");
  const std::string expected = "ping" + Number(7) + '\0' + Text("value");
  for (size_t step = 1; step <= asked.size(); ++step) {
    Store store = {{{"k", "value"}}};
    StoreSession session;
    std::string answers;
    for (size_t at = 0; at < asked.size(); at += step) {
      answers += session.Take(asked.substr(at, step), store).value();
    }
    EXPECT_EQ(answers, expected);
  }
}

TEST(StoreSession, IsBounded) {
  std::string counters = Hello();
  for (char key = 'A'; key <= 'Z'; ++key) {
    counters.append("\x04").append(Text({key})).append(Number(1));
  }
  const std::string most = "\x04" + Text("n") + Number(INT64_MAX);
  const std::string overflow = Hello() + most + most;
  const std::string filler(5000, '\0');
  for (const auto& [asked, complaint] : std::map<std::string, std::string>{
           {"\x03" + Text("k"), "not a TCPStore"},
           {Hello() + "\x03" + Number(UINT64_MAX) + filler, "too long"},
           {Hello() + "\x06" + Number(UINT64_MAX) + filler, "too long"},
           {Hello() + "\x01" + Text("k") + Text("mine"), "only count and read"},
           {overflow, "overflows"},
           {counters, "too many"}}) {
    Store store = {{{"k", "value"}}};
    EXPECT_THAT(MessageOf(StoreSession().Take(asked, store).status()),
                HasSubstr(complaint));
  }
}

std::map<std::string, size_t> Numbered(const Names& names) {
  std::map<std::string, size_t> sent;
  for (const std::string& name : names) sent.emplace(name, sent.size());
  return sent;
}

Assignment Fit(const Names& sent, const Names& parameters) {
  Readings readings;
  for (const std::string& name : parameters) readings[name];
  return Assign(Numbered(sent), readings);
}

TEST(Assign, FindsFusedExpertsAndLeavesBuffersAlone) {
  const Assignment fit =
      Fit({"m.0.mlp.experts.3.up_proj.weight", "m.0.mlp.experts.down_proj",
           "m.0.a.q_a.weight"},
          {"m.0.mlp.experts.w13_weight", "m.0.mlp.experts.w13_weight_scale",
           "m.0.a.fused_a.weight", "m.0.rope.cache"});
  EXPECT_THAT(fit.homes.at(0), ElementsAre("m.0.mlp.experts.w13_weight"));
  EXPECT_EQ(fit.homes.at(1), fit.homes.at(0));
  EXPECT_THAT(fit.homes.at(2), ElementsAre("m.0.a.fused_a.weight"));
  EXPECT_TRUE(fit.parameters.at("m.0.mlp.experts.w13_weight").quantized);
  EXPECT_THAT(fit.unmatched, IsEmpty());
  EXPECT_THAT(fit.unfilled, IsEmpty());
}

TEST(Assign, ListsWhatDoesNotFit) {
  const Assignment fit =
      Fit({"m.0.a.q_proj.base_layer.weight", "m.0.a.k_proj.weight",
           "m.0.a.v_proj.weight", "m.value.weight", "m.1.norm.weight",
           "m.norm.weight"},
          {"m.0.a.qkv_proj.weight", "m.0.norm.weight",
           "language_model.m.norm.weight"});
  EXPECT_THAT(fit.unmatched, ElementsAre(0, 3, 4, 5));
  EXPECT_THAT(fit.unfilled,
              ElementsAre("m.0.a.qkv_proj.weight",
                          "language_model.m.norm.weight", "m.0.norm.weight"));
}

TEST(Assign, SeesThroughNoWrapper) {
  const Assignment fit =
      Fit({"m.o_proj.base_layer.weight"}, {"m.o_proj.weight"});
  EXPECT_THAT(fit.unmatched, ElementsAre(0));
  EXPECT_THAT(fit.unfilled, ElementsAre("m.o_proj.weight"));
}

// The bytes of each recipe, for tensors of one character an element.
Names Shares(Cut cut, const Names& contents, uint64_t columns, uint32_t rank,
             uint32_t ranks) {
  Parameter parameter = {.kind = "", .cut = cut};
  std::vector<Tensor> tensors;
  for (const std::string& content : contents) {
    parameter.sources.push_back(tensors.size());
    tensors.push_back({std::to_string(tensors.size()),
                       {content.size() / columns, columns},
                       Dtype::kUint8});
  }
  Names shares;
  for (const auto& recipe :
       RecipesOf(parameter, Manifest(tensors), rank, ranks)) {
    std::string& share = shares.emplace_back();
    for (const auto& rows : recipe.parts()) {
      for (uint64_t row = 0; row < rows.count(); ++row) {
        share += contents[rows.tensor()].substr(
            rows.offset() + row * rows.pitch(), rows.width());
      }
    }
    share.append(recipe.padding(), '.');
  }
  return shares;
}

TEST(RecipesOf, CutsAsTensorParallelismDoes) {
  EXPECT_THAT(Shares(Cut::kNone, {"abcd"}, 2, 1, 2), ElementsAre("abcd"));
  EXPECT_THAT(Shares(Cut::kColumns, {"abcdefgh"}, 4, 1, 2),
              ElementsAre("cdgh"));
  EXPECT_THAT(Shares(Cut::kRows, {"abcd", "ABCD"}, 2, 1, 2),
              ElementsAre("cdCD"));
  EXPECT_THAT(Shares(Cut::kHeads, {"abcd", "kl", "vw"}, 1, 2, 4),
              ElementsAre("clw", "cklvw"));
  EXPECT_THAT(Shares(Cut::kVocabulary, {"abcdefghij"}, 2, 1, 16),
              ElementsAre("ij......"));
  EXPECT_THAT(Shares(Cut::kVocabulary, {"abcdefghij"}, 2, 2, 16),
              ElementsAre("........"));
  EXPECT_THAT(Shares(Cut::kRows, {"abc", "ABC"}, 1, 0, 2), IsEmpty());
}

TEST(Checksums, AreSha256OfRowsAndPadding) {
  const std::span<const std::byte> tensor =
      std::as_bytes(std::span("-a-b-c", 6));
  v1::EngineLinkCommand::Hash hash;
  v1::EngineLinkCommand::Rows& rows = *hash.add_recipes()->add_parts();
  rows.set_offset(1);
  rows.set_width(1);
  rows.set_count(3);
  rows.set_pitch(2);
  hash.add_recipes()->set_padding(5000);
  EXPECT_THAT(
      Checksums(hash, {&tensor, 1}).value(),
      ElementsAre(
          "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
          "7ca5bd879f393d9dd05b14f38add9c0fc6b67928f7f2d261b2e47a32ee8219e3"));
  rows.set_width(2);
  EXPECT_FALSE(Checksums(hash, {&tensor, 1}).ok());
}

TEST(Batches, StayWithinTheirLimits) {
  std::vector<Tensor> tensors;
  Names names;
  Readings readings;
  for (int i = 100; i < 200; ++i) {
    const uint64_t bytes = i < 104    ? kBatchBytes / 2
                           : i == 104 ? 3 * kBatchBytes
                                      : 1;
    tensors.push_back(
        {names.emplace_back(std::to_string(i)), {bytes}, Dtype::kUint8});
    readings[names.back()] = {{{"tp0", 0}, ""}, {{"tp1", 1}, ""}};
  }
  const SavedModel model = *SavedModel::Of(Manifest(tensors), {});
  std::vector<int> sizes;
  for (const SendBatch& batch : SendBatches(Numbered(names), model)) {
    sizes.push_back(batch.stage.tensors_size());
  }
  EXPECT_THAT(sizes, ElementsAre(2, 2, 1, kBatchTensors, 95 - kBatchTensors));
  std::vector<int> recipes;  // Ranks that hold the same share one.
  for (const HashBatch& batch :
       HashBatches(Assign(Numbered(names), readings), readings, model)) {
    recipes.push_back(batch.hash.recipes_size());
    EXPECT_EQ(batch.uses.size(), 2 * recipes.back());
  }
  EXPECT_EQ(recipes, sizes);
}

// Version V's parameters should all have the checksum "V".
class Judging : public ::testing::Test {
 protected:
  absl::StatusOr<std::set<size_t>> Load(uint64_t version,
                                        const Names& checksums,
                                        const std::string& extra = "") {
    readings_.clear();
    Predictions predictions;
    for (size_t i = 0; i < names_.size(); ++i) {
      readings_[names_[i]] = {{{"tp0", 0}, checksums[i]}};
      predictions[{names_[i], 0}] = {std::to_string(version)};
    }
    if (!extra.empty()) readings_[extra] = {{{"tp0", 0}, "x"}};
    assignment_ = Assign(Numbered(names_), readings_);
    const std::vector<Digest> digests(names_.size(), {version});
    return Judge(
        {manifest_, digests, assignment_, predictions, first_, readings_},
        history_);
  }

  Manifest ManifestOf(Dtype dtype) const {
    return Manifest({{names_[0], {1, 1}, dtype},
                     {names_[1], {1, 1}, dtype},
                     {names_[2], {1}, dtype}});
  }

  const Names names_ = {"m.0.w.weight", "m.1.w.weight", "m.only.weight"};
  Manifest manifest_ = ManifestOf(Dtype::kBfloat16);
  Assignment assignment_;
  Readings first_;
  Readings readings_;
  History history_;
};

TEST_F(Judging, AMismatchFailsIfItsKindMatchesElsewhere) {
  const absl::Status status = Load(1, {"1", "x", "1"}).status();
  EXPECT_TRUE(absl::IsDataLoss(status));
  EXPECT_THAT(MessageOf(status), HasSubstr("wrong bits for 'm.1.w.weight'"));
}

TEST_F(Judging, AMismatchFailsIfItOnceMatched) {
  EXPECT_THAT(Load(1, {"1", "1", "1"}).value(), ElementsAre(0, 1, 2));
  for (int retry = 0; retry < 2; ++retry) {
    EXPECT_THAT(MessageOf(Load(2, {"2", "2", "x"}).status()),
                HasSubstr("'m.only.weight'"));
  }
}

TEST_F(Judging, WhatCannotBePredictedMustChangeWithItsTensor) {
  EXPECT_THAT(Load(1, {"1", "1", "x"}).value(), ElementsAre(0, 1));
  EXPECT_THAT(Load(1, {"1", "1", "x"}).value(), ElementsAre(0, 1));
  EXPECT_THAT(MessageOf(Load(2, {"2", "2", "x"}).status()),
              HasSubstr("although 'm.only.weight' changed"));
  EXPECT_THAT(Load(2, {"2", "2", "y"}).value(), ElementsAre(0, 1));
}

TEST_F(Judging, AChangeInFloat32MayBeRoundedAway) {
  manifest_ = ManifestOf(Dtype::kFloat32);
  ASSERT_TRUE(Load(1, {"1", "1", "x"}).ok());
  EXPECT_THAT(Load(2, {"2", "2", "x"}).value(), ElementsAre(0, 1));
}

TEST_F(Judging, ABf16EngineReadsBackNothingOfAnFp16Run) {
  manifest_ = ManifestOf(Dtype::kFloat16);
  EXPECT_TRUE(Load(1, {"x", "x", "x"}).value().empty());
  EXPECT_THAT(MessageOf(Load(2, {"y", "y", "x"}).status()),
              HasSubstr("The run serves float16"));
}

TEST_F(Judging, AFirstLoadThatChangesNothingMustLeaveAMatrixRight) {
  ASSERT_TRUE(Load(1, {"x", "x", "1"}).ok());
  first_ = readings_;
  history_ = {};
  EXPECT_THAT(MessageOf(Load(1, {"x", "x", "1"}).status()),
              HasSubstr("it loaded nothing"));

  history_ = {};
  ASSERT_TRUE(Load(1, {"1", "1", "x"}).ok());
  first_ = readings_;
  history_ = {};
  EXPECT_THAT(Load(1, {"1", "1", "x"}).value(), ElementsAre(0, 1));
}

TEST_F(Judging, AQuantizedLayerIsHeldToNeitherRule) {
  EXPECT_THAT(Load(1, {"1", "x", "1"}, "m.1.w.weight_scale").value(),
              ElementsAre(0, 2));
  EXPECT_THAT(Load(2, {"2", "x", "2"}, "m.1.w.weight_scale").value(),
              ElementsAre(0, 2));
}

TEST_F(Judging, AnAuditCoversWeightsThatWereOnlyReceivedButNoBuffers) {
  ASSERT_TRUE(Load(1, {"1", "1", "x"}, "m.rope.cache").ok());
  Readings now = readings_;
  now["m.rope.cache"].begin()->second = "y";
  EXPECT_TRUE(Audit(now, readings_, assignment_, manifest_).ok());
  now["m.only.weight"].begin()->second = "y";
  const absl::Status status = Audit(now, readings_, assignment_, manifest_);
  EXPECT_TRUE(absl::IsDataLoss(status));
  EXPECT_THAT(MessageOf(status), HasSubstr("'m.only.weight' on tp0"));
}

}  // namespace
}  // namespace unstick
