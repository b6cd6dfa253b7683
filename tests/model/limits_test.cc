// The limits that only a whole run, or a whole cluster, can reach.
#include "model/limits.h"

#include "model/cells.h"
#include "model/geometry.h"
#include "model/schedule.h"
#include "model/tiling.h"
#include "model/work_limits.h"
#include "tests/support/random.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

// The first `count` elements, each as a shard.
absl::Status TileByElement(const Shape& shape, uint64_t count) {
  std::vector<Region> regions(count);
  std::vector<HeldRegion> held(count);
  for (uint64_t i = 0; i < count; ++i) {
    regions[i] = FlatRange{i, 1};
    held[i] = {0, &regions[i]};
  }
  return CheckTiling(shape, held).status();
}

TEST(Limits, AGridOfTheLargestWorldIsCheckedButNotAHypercube) {
  ASSERT_OK(TileByElement({256, 256}, kMaxWorldSize));
  EXPECT_TRUE(FailsWith(TileByElement(Shape(12, 2), 4096),
                        "1024 comparisons each, above the limit of 512"));
  EXPECT_TRUE(FailsWith(TileByElement({kMaxBoxes + 1}, kMaxBoxes + 1),
                        "distinct boxes are above the limit"));
}

TEST(Limits, OverlapsAreCountedAsTheyAreMade) {
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    Random random(seed);
    const Shape shape = random.AnyShape(600);
    const Region have = random.Cut(shape).back();
    const Region want = random.Cut(shape).back();
    ASSERT_EQ(CountOverlaps(shape, have, want),
              Overlaps(shape, have, want).size());
    if (!std::holds_alternative<Box>(have)) continue;
    ASSERT_EQ(CountOverlaps(shape, have, have), Strips(shape, have).size());
  }
}

TEST(Limits, CutsThatCrossCannotMakeALoadOfCountlessPieces) {
  const auto check = [](uint64_t rows) {
    const Manifest manifest({{"w", {rows, 4, 4}}});
    const Holding left = {{{0, Box{{0, 0, 0}, {rows, 4, 2}}, 0}}};
    const Holding right = {{{0, Box{{0, 0, 2}, {rows, 4, 2}}, 1}}};
    const Region slice = Box{{0, 0, 0}, {rows, 2, 4}};
    const Want want = {0, 0, &slice};
    return CheckRoutable(manifest, std::vector{&left, &right}, {&want, 1});
  };
  ASSERT_OK(check(kMaxPiecesPerLoad / 2));
  EXPECT_TRUE(
      FailsWith(check(kMaxPiecesPerLoad / 2 + 1), "pieces of one load"));
}

TEST(Limits, SlicesTimesShards) {
  constexpr uint64_t kShards = 10'000;
  Holding holding;
  for (uint64_t i = 0; i < kShards; ++i)
    holding.extents.push_back({0, FlatRange{i, 1}, i});
  const Region slice = FlatRange{0, 1};
  const std::vector wants(kMaxSliceShardPairs / kShards + 1,
                          Want{0, 0, &slice});
  EXPECT_TRUE(
      FailsWith(CheckRoutable(Manifest({{"w", {kShards}}}),
                              std::vector{&std::as_const(holding)}, wants),
                "pairs of a slice and a stored shard"));
}

TEST(Limits, TheCutsOfAScheduleAddUpOverItsTensors) {
  const Extent extents[] = {{0, FlatRange{0, 8}}, {0, FlatRange{2, 2}}};
  const Claim claims[] = {{&extents[0], 0, false}, {&extents[1], 0, true}};
  uint64_t work = kMaxCutsPerSchedule - 4;
  const auto cut = [&] {
    return ForEachCell({8}, claims, work,
                       [](const Box&, auto) { return absl::OkStatus(); });
  };
  ASSERT_OK(cut());
  EXPECT_TRUE(FailsWith(cut(), "cuts of slices by shards and slices"));
}

TEST(Limits, RowsAndColumnsCannotMakeAScheduleOfCountlessCells) {
  constexpr uint64_t kRows = 4000;
  constexpr uint64_t kColumns = kMaxCellsPerSchedule / kRows + 1;
  Holding rows;
  Holding columns;
  for (uint64_t i = 0; i < kRows; ++i) {
    rows.extents.push_back({0, Box{{i, 0}, {1, kColumns}}, i});
  }
  for (uint64_t i = 0; i < kColumns; ++i) {
    columns.extents.push_back({0, Box{{0, i}, {kRows, 1}}, 0});
  }
  const Source source = {{0, 0}, &rows};
  const Receiver receiver = {{1, 1, 1}, &columns};
  EXPECT_TRUE(FailsWith(PlanSchedule(Manifest({{"w", {kRows, kColumns}}}),
                                     {&source, 1}, {&receiver, 1}, 1 << 20),
                        "cells of one schedule"));
}

TEST(Limits, PatternsTimesNames) {
  Settings settings = {.keep = Patterns()};
  while (settings.keep->size() < kMaxKeepPatterns) {
    settings.keep->insert(std::to_string(settings.keep->size()));
  }
  Layout layout;
  for (uint64_t i = 0; i <= kMaxPatternMatches / kMaxKeepPatterns; ++i) {
    layout.shards.push_back({std::to_string(i), Dtype::kFloat32, {}, Box()});
  }
  const Declaration declaration = {&settings, &layout};
  EXPECT_TRUE(FailsWith(PlanShards({&declaration, 1}, nullptr),
                        "pairs of a keep pattern and a name"));
}

TEST(Limits, NamesOfARun) {
  const auto check = [](uint64_t aliases, size_t length) {
    Tensor tensor = {"w", {}};
    for (uint64_t i = 0; i < aliases; ++i) {
      tensor.aliases.emplace_back(std::to_string(i)).resize(length, '_');
    }
    return CheckTensors({&tensor, 1});
  };
  EXPECT_TRUE(FailsWith(check(kMaxNames, 8), "tensors and aliases"));
  EXPECT_TRUE(FailsWith(check(kMaxBytesOfNames / kMaxNameBytes, kMaxNameBytes),
                        "bytes of names"));
}

TEST(Limits, AManifestThatIsReceivedIsCheckedLikeOneThatIsMade) {
  using Tensors = std::vector<Tensor>;
  const Tensor tied = {.name = "a", .shape = {}, .aliases = {"b"}};
  EXPECT_TRUE(FailsWith(CheckTensors(Tensors{tied, {"b", {}}}),
                        "two tensors are named 'b'"));
  EXPECT_TRUE(FailsWith(CheckTensors(Tensors{{"a", {}, Dtype::kInt8, true}}),
                        "is not float32"));
  Tensors large(65, {"", {kMaxTensorElements}});
  for (size_t i = 0; i < large.size(); ++i) large[i].name = std::to_string(i);
  EXPECT_TRUE(FailsWith(CheckTensors(large), "the model is above the limit"));
}

}  // namespace
}  // namespace unstick::testing
