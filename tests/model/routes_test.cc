#include "model/routes.h"

#include <set>

#include "model/geometry.h"
#include "model/load_plan.h"
#include "tests/model/job.h"
#include "tests/support/status.h"

namespace unstick::testing {
namespace {

// The holders' shards without their replicas, in one buffer.
Holding AllShardsOf(const Job& job) {
  std::vector<Extent> extents;
  std::set<uint64_t> tiles;
  std::set<size_t> whole;
  for (const Holding& holding : job.holdings) {
    for (const Extent& extent : holding.extents) {
      if (extent.tile == kWhole ? whole.insert(extent.tensor).second
                                : tiles.insert(extent.tile).second) {
        extents.push_back(extent);
      }
    }
  }
  std::erase_if(extents, [&](const Extent& extent) {
    return extent.tile != kWhole && whole.contains(extent.tensor);
  });
  return LayOut(job.manifest(), extents);
}

TEST(Routes, AnyShardsReachAnySlicesOnceInBoundedBuckets) {
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Job job = AnyJob(random);
    const Holding holding = AllShardsOf(job);
    const Values stored = job.BufferOf(holding);
    const Holding slices = job.AnySlices(random);
    const std::vector<Want> wants = WantsOf(slices);
    const uint64_t limit = kSmallestBucket * random.Between(1, 12);

    Loaded loaded(job, wants);
    for (const Bucket& bucket :
         FillBuckets(Route(job.manifest(), holding, wants), limit)) {
      ASSERT_LE(bucket.size, limit);
      Values packed(bucket.size / 4);
      for (const Move& move : bucket.moves) {
        Pack(move, stored, packed);
        Apply(PieceInBucket(move, 0), packed, loaded.slices[move.piece.slice]);
        // The digests go by the strip, and wide accesses by the alignment.
        const Strip& strip = move.strip;
        ASSERT_EQ(packed[move.bucket_offset / 4 + strip.count() - 1] & 0xFFFFFF,
                  strip.first + (strip.rows - 1) * strip.stride + strip.length);
        ASSERT_EQ((move.bucket_offset - strip.first % 8 * 4) % 16, 0);
      }
    }
    ASSERT_EQ(loaded.slices, loaded.expected);
  }
}

TEST(Routes, ATensorPastTwoToThe32FillsFewMovesWithTheRightIndices) {
  const Shape shape = {uint64_t{1} << 20, uint64_t{1} << 14};
  const Manifest manifest({{"w", shape}});
  const Holding whole = LayOut(manifest, {{0, WholeTensor(shape)}});
  const Holding columns =
      LayOut(manifest, {{0, Box{{0, 1 << 13}, {1 << 20, 1 << 13}}, 0}});
  const uint64_t limit = 64 << 20;
  const auto moves = RouteCells(manifest, whole, columns);
  ASSERT_OK(moves);
  const auto buckets = FillBuckets(*moves, limit);
  ASSERT_EQ(buckets.size(), 512);
  for (const std::vector<Move>& last :
       {buckets.back().moves, MovesInto(*moves, {511 * limit, limit})}) {
    ASSERT_EQ(last.size(), 1);
    const auto& [strip, size, piece, offset, extent] = last[0];
    EXPECT_EQ(strip.first, ((1ULL << 20) - 2048) * (1 << 14) + (1 << 13));
    EXPECT_EQ(piece.buffer_offset, 4 * strip.first);
    EXPECT_EQ(piece.slice_offset + strip.count(), 1ULL << 33);
  }
}

TEST(Routes, CellsThatABufferLacksOrHasTwiceAreRefused) {
  const Manifest manifest({{"w", {8}}});
  const Extent half = {0, FlatRange{0, 4}, 0};
  const Holding cells = LayOut(manifest, {{0, FlatRange{0, 8}}});
  for (const Holding& held :
       {LayOut(manifest, {half}), LayOut(manifest, {half, half})}) {
    EXPECT_TRUE(FailsWith(RouteCells(manifest, held, cells), "does not fit"));
  }
}

TEST(LoadPlan, OwnShardsAPartialCopyAndWindowsGiveEachElementOnce) {
  int staged = 0;
  int from_both = 0;
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Job job = AnyJob(random);
    const Manifest& manifest = job.manifest();
    std::vector<Extent> parts[3];  // Its own, in the copy, and elsewhere.
    for (const Extent& extent : AllShardsOf(job).extents) {
      parts[random.Between(0, 2)].push_back(extent);
    }
    const Holding own = LayOut(manifest, parts[0]);
    const Holding copy = LayOut(manifest, parts[1]);
    const Holding slices = job.AnySlices(random);
    const std::vector<Want> wants = WantsOf(slices);
    const auto plan = PlanLoad(manifest, own, copy, wants);
    ASSERT_OK(plan);
    Loaded loaded(job, wants);
    loaded.Take(plan->from_own, job.BufferOf(own));
    loaded.Take(plan->from_copy, job.BufferOf(copy));
    for (const Want& want : plan->staged) {
      ASSERT_NE(loaded.slices[want.slice], loaded.expected[want.slice]);
    }

    const uint64_t limit = kSmallestBucket * random.Between(1, 12);
    for (const LoadWindow& window :
         CutIntoWindows(manifest, plan->staged, limit)) {
      ASSERT_LE(window.parts.size, limit);
      // A part comes without the sidecar's own shards, as in a schedule.
      const std::vector<Want> of_window = window.Wants();
      for (size_t i = 0; i < of_window.size(); ++i) {
        const Extent& part = window.parts.extents[i];
        const Shape& shape = manifest.tensors()[part.tensor].shape;
        std::vector<Extent> cells;
        for (const auto* others : {&parts[1], &parts[2]}) {
          for (const Extent& other : *others) {
            if (other.tensor != part.tensor) continue;
            for (const Box& box : AsBoxes(shape, other.region)) {
              const auto cell = Intersect(box, AsBoxes(shape, part.region)[0]);
              if (cell) cells.push_back({part.tensor, *cell, 0});
            }
          }
        }
        const Holding arrived = LayOut(manifest, cells);
        loaded.Take(Route(manifest, arrived, {&of_window[i], 1}),
                    job.BufferOf(arrived));
      }
    }
    ASSERT_EQ(loaded.slices, loaded.expected);
    staged += !plan->staged.empty();
    from_both += !plan->from_own.empty() && !plan->from_copy.empty();
  }
  EXPECT_GT(staged, 100);
  EXPECT_GT(from_both, 100);
}

TEST(LoadPlan, SlicesToReceiveLeaveOutRepeatsAndWhatIsHeldInAnyOrder) {
  const Manifest manifest({{"a", {4, 4}}, {"b", {4}}});
  const Holding own = LayOut(manifest, {{0, FlatRange{0, 8}, 0}});
  const Box rows = {{1, 0}, {2, 4}};
  Holding slices = {{{1, Box{{0}, {4}}},
                     {0, Box{{0, 1}, {2, 2}}},
                     {0, FlatRange{4, 8}},
                     {0, FlatRange{12, 0}},
                     {0, rows}}};
  const Holding expected =
      LayOut(manifest, {{0, rows, 0}, {1, WholeTensor({4})}});
  EXPECT_EQ(SlicesToReceive(manifest, own, WantsOf(slices)), expected);
  std::ranges::reverse(slices.extents);
  EXPECT_EQ(SlicesToReceive(manifest, own, WantsOf(slices)), expected);
}

TEST(Placement, OnlyAReplicaMakesUpForALostHolder) {
  std::vector<Layout> layouts(4);
  for (uint64_t rank = 0; rank < 4; ++rank) {
    layouts[rank].shards = {
        {"w", Dtype::kUint32, {64, 16}, Box{{rank % 2 * 32, 0}, {32, 16}}}};
  }
  const Job job(layouts, std::vector<size_t>{0, 1, 2, 3});
  for (const Holding& holding : job.holdings) EXPECT_EQ(holding.size, 2048);
  EXPECT_TRUE(Covers(job.manifest(), job.holdings, {false, true, true, false}));
  EXPECT_FALSE(
      Covers(job.manifest(), job.holdings, {false, true, false, true}));
}

}  // namespace
}  // namespace unstick::testing
