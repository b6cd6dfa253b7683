#include "model/shard_plan.h"

#include "base/address.h"
#include "base/text.h"
#include "model/names.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

using ::testing::ElementsAre;

Shard Whole(const std::string& name, Dtype dtype = Dtype::kFloat32) {
  return {name, dtype, {4}, FlatRange{0, 4}};
}

absl::StatusOr<ShardPlan> PlanOne(
    const Layout& layout, const Settings& settings = {},
    std::shared_ptr<const Definition> run = nullptr) {
  const Declaration declaration = {&settings, &layout};
  return PlanShards({&declaration, 1}, std::move(run));
}

TEST(Names, OnlyWholeWrapperPartsGo) {
  EXPECT_EQ(WithoutWrappers("module._orig_mod.a._fsdp_wrapped_module.b."
                            "_checkpoint_wrapped_module.weight"),
            "a.b.weight");
  EXPECT_EQ(WithoutWrappers("submodule.my_module.module"),
            "submodule.my_module.module");
}

TEST(Names, UsersTextStaysText) {
  EXPECT_EQ(Printable("层.größe"), "层.größe");
  EXPECT_EQ(Printable("a\x1b[2J\n\xc2\x9b\xff\xed\xa0\x80"),
            R"(a\x1b[2J\x0a\xc2\x9b\xff\xed\xa0\x80)");
  for (const char* name :
       {"../a.json", "/a.json", ".a.json", "a.bin", "unstick.json"}) {
    EXPECT_FALSE(IsModelFile(name)) << name;
  }
}

TEST(Addresses, AreHostAndPortOrAUnixPath) {
  for (const char* text :
       {"127.0.0.9:1", "[::1]:65535", "localhost:0", "unix:/a/b"}) {
    ASSERT_OK(ParseAddress(text));
    EXPECT_EQ(ParseAddress(text)->ToString(), text);
    EXPECT_TRUE(ParseAddress(text)->IsLoopback());
  }
  for (const char* text : {"0.0.0.0:1", "[::]:1", "127.example:1"}) {
    EXPECT_FALSE(ParseAddress(text)->IsLoopback()) << text;
  }
  for (const char* text : {"", "host", "host:", ":1", "host:65536", "host:-1",
                           "::1:1", "http://host:1", "unix:"}) {
    EXPECT_FALSE(ParseAddress(text).ok()) << text;
  }
}

TEST(ShardPlan, RoundsFloat32UnlessAnyOfItsNamesIsKept) {
  const auto plan = PlanOne({{Whole("a"), Whole("module.b.gate"),
                              Whole("c", Dtype::kFloat16), Whole("z")},
                             {{"z", "d.gate"}}},
                            {.keep = Patterns{"*.gate", "typo"}});
  ASSERT_OK(plan);
  std::vector<bool> rounded;
  for (const Tensor& tensor : plan->definition->manifest.tensors()) {
    rounded.push_back(tensor.rounded);
  }
  EXPECT_THAT(rounded, ElementsAre(true, false, false, false));
  EXPECT_THAT(plan->warnings,
              ElementsAre("the keep pattern 'typo' matches no tensor"));
}

TEST(ShardPlan, TiesMergeUnderTheNameThatSortsLastByBytes) {
  const auto plan =
      PlanOne({{Whole("b")}, {{"b", "Z"}, {"é", "module.c"}, {"c", "Z"}}});
  ASSERT_OK(plan);
  const Tensor& tensor = plan->definition->manifest.tensors().at(0);
  EXPECT_EQ(tensor.name, "é");
  EXPECT_THAT(tensor.aliases, ElementsAre("Z", "b", "c"));
}

TEST(ShardPlan, AnUnchangedRunKeepsItsDefinition) {
  const Layout layout = {{Whole("a"), Whole("b")}, {}};
  const auto first = PlanOne(layout, {.seed = 3, .keep = Patterns{"b"}});
  ASSERT_OK(first);
  const auto second = PlanOne(layout, {}, first->definition);
  ASSERT_OK(second);
  EXPECT_EQ(second->definition, first->definition);
}

TEST(ShardPlan, RefusesWhatCannotBeOneModel) {
  EXPECT_TRUE(FailsWith(PlanOne({}), "no tensors"));
  EXPECT_TRUE(FailsWith(PlanOne({{Whole("a"), Whole("module.a")}, {}}),
                        "'a' and 'module.a' are both 'a'"));
  EXPECT_TRUE(
      FailsWith(PlanOne({{Whole("a")}, {{"x", "y"}}}), "no tensor 'x'"));
  EXPECT_TRUE(FailsWith(
      PlanOne({{Whole("a"), Whole("b", Dtype::kInt32)}, {{"a", "b"}}}),
      "'a' is float32 [4] on rank 0, but 'b' is int32 [4]"));
  EXPECT_TRUE(FailsWith(
      PlanOne({{Whole("a")}, {}}, {.mode = Mode::kHeld, .redraw_every = 2}),
      "only to mode stochastic"));
}

TEST(Layout, SizesCannotOverflow) {
  const uint64_t huge = uint64_t{1} << 63;
  for (const Shard& shard : {
           Shard{"a", Dtype::kFloat32, {huge, 2}, FlatRange{}},
           Shard{"a", Dtype::kFloat32, {0, huge}, FlatRange{}},
           Shard{"a", Dtype::kFloat32, {4}, FlatRange{~uint64_t{0}, 2}},
           Shard{"a", Dtype::kFloat32, {4}, Box{{huge}, {huge}}},
           Shard{"a", Dtype::kFloat32, {4, 4}, Box{{0}, {4}}},
       }) {
    EXPECT_TRUE(FailsWith(CheckLayout({{shard}, {}}), "tensor 'a'"));
  }
}

TEST(Layout, PhiloxBlocksStartAtAlignedOffsets) {
  const Layout layout = {{{"a", Dtype::kInt8, {3}, FlatRange{0, 3}},
                          {"b", Dtype::kFloat32, {99}, FlatRange{5, 90}}},
                         {}};
  const uint64_t index_8 = StreamOf(layout)[1].offset + 3 * sizeof(float);
  EXPECT_EQ(index_8 % 16, 0);
}

}  // namespace
}  // namespace unstick::testing
