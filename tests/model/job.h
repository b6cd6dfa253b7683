// Small random jobs, whose elements can be followed one by one.
#ifndef UNSTICK_TESTS_MODEL_JOB_H_
#define UNSTICK_TESTS_MODEL_JOB_H_

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "model/routes.h"
#include "tests/support/random.h"

namespace unstick::testing {

// Each element's value says which it is. Padding is 0.
using Values = std::vector<uint32_t>;

// Ranks on holders. All tensors are uint32.
struct Job {
  Job(const std::vector<Layout>& layouts, std::span<const size_t> holders) {
    const Settings settings;
    std::vector<Declaration> ranks;
    std::vector<const Layout*> pointers;
    for (const Layout& layout : layouts) {
      ranks.push_back({&settings, &layout});
      pointers.push_back(&layout);
    }
    plan = *PlanShards(ranks, nullptr);
    holdings = PlaceOnHolders(plan, pointers, holders).holdings;
  }

  const Manifest& manifest() const { return plan.definition->manifest; }

  Values ValuesOf(size_t tensor, const Region& region) const {
    Values values;
    for (uint64_t index :
         IndicesOf(manifest().tensors()[tensor].shape, region)) {
      values.push_back(tensor << 24 | (index + 1));
    }
    return values;
  }

  Values BufferOf(const Holding& holding) const {
    Values buffer(holding.size / 4);
    for (const Extent& extent : holding.extents) {
      uint64_t at = extent.offset / 4;
      for (uint32_t value : ValuesOf(extent.tensor, extent.region)) {
        buffer.at(at++) = value;
      }
    }
    return buffer;
  }

  // They may overlap, repeat or be empty, so they are not laid out.
  Holding AnySlices(Random& random) const {
    Holding slices;
    for (uint64_t count = random.Between(1, 6); count > 0; --count) {
      const size_t tensor = random.Between(0, manifest().tensors().size() - 1);
      const auto cut = random.Cut(manifest().tensors()[tensor].shape);
      slices.extents.push_back(
          {tensor, cut[random.Between(0, cut.size() - 1)]});
    }
    return slices;
  }

  ShardPlan plan;
  std::vector<Holding> holdings;
};

// Up to six holders, among which some shards have replicas.
inline Job AnyJob(Random& random) {
  std::vector<Layout> layouts(random.Between(1, 6));
  for (const char* name : {"a", "b", "c"}) {
    const Shape shape = random.AnyShape(400);
    for (const Region& region : random.Cut(shape)) {
      for (uint64_t copies = random.Between(1, 3); copies > 0; --copies) {
        layouts[random.Between(0, layouts.size() - 1)].shards.push_back(
            {name, Dtype::kUint32, shape, region});
      }
    }
  }
  std::vector<size_t> holders;
  const uint64_t count = random.Between(1, layouts.size());
  while (holders.size() < layouts.size()) {
    holders.push_back(holders.size() % count);
  }
  return {layouts, holders};
}

// Adding, so that an element that is written twice is wrong.
inline void Apply(const Piece& piece, const Values& from, Values& to) {
  for (uint64_t row = 0; row < piece.rows; ++row) {
    for (uint64_t i = 0; i < piece.length; ++i) {
      to.at(piece.slice_offset + row * piece.slice_stride + i) +=
          from.at(piece.buffer_offset / 4 + row * piece.buffer_stride + i);
    }
  }
}

inline void Pack(const Move& move, const Values& buffer, Values& bucket) {
  Piece packing = move.piece;
  packing.slice_offset = move.bucket_offset / 4;
  packing.slice_stride = packing.length;
  Apply(packing, buffer, bucket);
}

// What a subscriber has after some moves.
struct Loaded {
  Loaded(const Job& job, std::span<const Want> wants) {
    for (const Want& want : wants) {
      expected.push_back(job.ValuesOf(want.tensor, *want.region));
      slices.emplace_back(expected.back().size());
    }
  }

  void Take(std::span<const Move> moves, const Values& buffer) {
    for (const Move& move : moves) {
      Apply(move.piece, buffer, slices.at(move.piece.slice));
    }
  }

  std::vector<Values> expected;
  std::vector<Values> slices;
};

}  // namespace unstick::testing

#endif  // UNSTICK_TESTS_MODEL_JOB_H_
