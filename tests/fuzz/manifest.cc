// The messages of a step and a load, as parts: the run's Definition, a Join,
// the Layout that is wanted, and then each rank's. With no ranks, the second
// and third are a Holding and a Move.
#include <set>

#include "model/geometry.h"
#include "model/selection.h"
#include "model/work_limits.h"
#include "proto/convert_cluster.h"
#include "tests/fuzz/target.h"
#include "tests/support/random.h"

namespace unstick::fuzz::manifest {
namespace {

using testing::IndicesOf;

// Up to this size, every element is followed.
constexpr uint64_t kSmallModelBytes = 2048;

template <typename Message>
Message Parse(const std::string& bytes) {
  const google::protobuf::LogSilencer quiet;
  Message message;
  if (!message.ParseFromString(bytes)) message.Clear();
  return message;
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (uint64_t seed = 0; seed < 24; ++seed) {
    testing::Random random(seed);
    std::vector<Layout> ranks(random.Between(1, 3));
    ranks[0].ties = {{"a", "module.b"}};
    const Shape shape = random.AnyShape(seed % 4 == 0 ? 1ULL << 44 : 60);
    for (const Region& region : random.Cut(shape)) {
      for (uint64_t copies = random.Between(1, 2); copies > 0; --copies) {
        ranks[random.Between(0, ranks.size() - 1)].shards.push_back(
            {"a", Dtype::kFloat32, shape, region});
      }
    }
    ranks[0].shards.push_back({"k", Dtype::kFloat32, {3}, FlatRange{0, 3}});
    const Layout wanted = {
        {{"b", Dtype::kBfloat16, shape, random.Cut(shape).back()}},
        {{"b", "x"}}};
    const Definition run = {
        {},
        {"k*"},
        Manifest({{"b", shape, Dtype::kFloat32, true, {"a"}}, {"k", {3}}}),
        {{"config.json", "{}"}}};
    v1::Join join;
    SetSettings({.seed = 0,
                 .mode = run.rounding.mode,
                 .redraw_every = 1,
                 .keep = run.keep,
                 .files = run.files},
                join);
    std::vector<std::string> parts = {
        random.OneIn(2) ? ToProto(run).SerializeAsString() : "",
        join.SerializeAsString(), ToProto(wanted).SerializeAsString()};
    for (const Layout& rank : ranks) {
      parts.push_back(ToProto(rank).SerializeAsString());
    }
    seeds.push_back(JoinParts(parts));
    if (seed >= 2) continue;
    const Holding holding = {
        {{0, WholeTensor(shape)}, {1, FlatRange{1, 2}, 7}}};
    const Move move = {
        {0, 1, 2, 2}, 2, {.length = 1, .rows = 2, .buffer_stride = 2}};
    seeds.push_back(JoinParts({ToProto(run).SerializeAsString(),
                               ToProto(holding).SerializeAsString(),
                               ToProto(move).SerializeAsString()}));
  }
  return seeds;
}

void CheckHolding(const Manifest& manifest, const Holding& holding) {
  Uint128 end = 0;
  for (const Extent& extent : holding.extents) {
    REQUIRE(extent.offset >= end);
    end = extent.offset +
          Uint128{ElementCount(extent.region)} *
              SizeOf(manifest.tensors()[extent.tensor].served_dtype());
  }
  REQUIRE(end <= holding.size);
  const auto again = FromProto(ToProto(holding), manifest);
  REQUIRE(again.ok() && again->size == holding.size);
}

void CheckMove(const Move& move, uint64_t buffer_size, uint64_t bucket_size) {
  const Piece& piece = move.piece;
  const Uint128 span =
      Uint128{piece.rows - 1} * piece.buffer_stride + piece.length;
  REQUIRE(piece.buffer_offset + span * move.element_size <= buffer_size);
  REQUIRE(move.bucket_offset +
              Uint128{piece.rows} * piece.length * move.element_size <=
          bucket_size);
}

bool RunTransfer(const Manifest& manifest, const v1::Holding& held,
                 const v1::Move& asked) {
  const auto holding = FromProto(held, manifest);
  if (IsRefused(holding)) return false;
  CheckHolding(manifest, *holding);
  const auto move = FromProto(asked, holding->size, 4096);
  if (IsRefused(move)) return false;
  CheckMove(*move, holding->size, 4096);
  return true;
}

// The shards that are no replicas hold each element once.
void CheckTiles(const Plan& plan, const std::vector<Layout>& ranks) {
  const Manifest& manifest = plan.definition->manifest;
  std::vector<uint64_t> counts(manifest.tensors().size());
  std::set<std::pair<size_t, uint64_t>> elements;
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    uint64_t end = 0;
    for (const StreamEntry& entry : StreamOf(ranks[rank])) {
      REQUIRE(entry.offset >= std::exchange(end, entry.end()));
      REQUIRE(entry.offset % entry.element_size == 0);
    }
    for (uint32_t i = 0; i < ranks[rank].shards.size(); ++i) {
      const auto& [tensor, original] = plan.ranks[rank][i];
      const Shard& shard = ranks[rank].shards[i];
      const Shard& first = ranks[original.rank].shards[original.shard];
      REQUIRE(shard.shape == manifest.tensors()[tensor].shape);
      REQUIRE(AsBoxes(shard.shape, shard.region) ==
              AsBoxes(first.shape, first.region));
      if (&first != &shard) continue;
      counts[tensor] += ElementCount(shard.region);
      if (manifest.served_bytes() > kSmallModelBytes) continue;
      for (uint64_t index : IndicesOf(shard.shape, shard.region)) {
        REQUIRE(elements.emplace(tensor, index).second);
      }
    }
  }
  for (size_t i = 0; i < counts.size(); ++i) {
    REQUIRE(counts[i] == ElementCount(manifest.tensors()[i].shape));
  }
}

// Each element of a holding or a slice, as its tensor and index.
using Element = std::pair<size_t, uint64_t>;

std::map<uint64_t, Element> ElementsByOffset(const Manifest& manifest,
                                             const Holding& holding) {
  std::map<uint64_t, Element> elements;
  for (const Extent& extent : holding.extents) {
    const Tensor& tensor = manifest.tensors()[extent.tensor];
    uint64_t offset = extent.offset;
    for (uint64_t index : IndicesOf(tensor.shape, extent.region)) {
      elements[offset] = {extent.tensor, index};
      offset += SizeOf(tensor.served_dtype());
    }
  }
  return elements;
}

// Every wanted element is copied once, from where it lies.
void CheckElements(const Manifest& manifest, std::span<const Holding> holdings,
                   std::span<const Want> wants,
                   std::span<const Bucket> buckets) {
  std::vector<std::map<uint64_t, Element>> stored;
  for (const Holding& holding : holdings)
    stored.push_back(ElementsByOffset(manifest, holding));
  std::vector<std::map<uint64_t, Element>> slices(wants.size());
  for (const Bucket& bucket : buckets) {
    for (const Move& move : bucket.moves) {
      const Piece& piece = move.piece;
      for (uint64_t i = 0; i < move.strip.count(); ++i) {
        const uint64_t row = i / piece.length;
        const uint64_t column = i % piece.length;
        const Element element = stored[bucket.holder].at(
            piece.buffer_offset +
            (row * piece.buffer_stride + column) * move.element_size);
        REQUIRE(element.second ==
                move.strip.first + row * move.strip.stride + column);
        REQUIRE(
            slices[piece.slice]
                .emplace(piece.slice_offset + row * piece.slice_stride + column,
                         element)
                .second);
      }
    }
  }
  for (const Want& want : wants) {
    uint64_t position = 0;
    for (uint64_t index :
         IndicesOf(manifest.tensors()[want.tensor].shape, *want.region)) {
      REQUIRE(slices[want.slice].at(position++) == Element(want.tensor, index));
    }
  }
}

bool RunLoad(const Manifest& manifest, std::span<const Holding> holdings,
             const v1::Layout& asked) {
  const auto wanted =
      asked.shards().empty() ? WholeModel(manifest) : FromProto(asked);
  if (IsRefused(wanted)) return false;
  const auto tensors = MatchSlices(manifest, *wanted);
  if (IsRefused(tensors)) return false;
  std::vector<Want> wants;
  uint64_t bytes = 0;
  uint64_t pieces = 0;
  for (const Shard& slice : wanted->shards) {
    wants.push_back({wants.size(), (*tensors)[wants.size()], &slice.region});
    bytes += ElementCount(slice.region) * SizeOf(slice.dtype);
    for (const Holding& holding : holdings) {
      for (const Extent& extent : holding.extents) {
        if (extent.tensor != wants.back().tensor) continue;
        pieces += CountOverlaps(slice.shape, extent.region, slice.region);
      }
    }
  }
  if (!CheckRoutable(manifest, holdings, wants).ok()) return false;
  if (pieces > 1000) return true;  // Allowed, but too slow here.

  std::vector<bool> usable(holdings.size(), true);
  usable[0] = false;
  usable[0] = !Covers(manifest, holdings, usable);
  const Receiver receiver = {bytes % (holdings.size() + 1), bytes};
  const std::vector limits(holdings.size(),
                           kSmallestBucket + RoundUp(bytes / 8, 64));
  const auto buckets = FillBuckets(
      Route(manifest, holdings, usable, wants, receiver), limits, bytes);
  for (const Bucket& bucket : buckets) {
    REQUIRE(usable[bucket.holder] && bucket.size <= limits[0]);
    const uint64_t size = holdings[bucket.holder].size;
    for (const Move& move : bucket.moves) {
      CheckMove(move, size, bucket.size);
      REQUIRE(FromProto(ToProto(move), size, bucket.size).ok());
      bytes -= move.bytes();
    }
  }
  REQUIRE(bytes == 0);
  if (manifest.served_bytes() <= kSmallModelBytes)
    CheckElements(manifest, holdings, wants, buckets);
  return true;
}

bool RunStep(std::shared_ptr<const Definition> run, const v1::Join& join,
             const std::vector<Layout>& ranks, const v1::Layout& wanted) {
  const auto settings = SettingsOf(join);
  if (IsRefused(settings)) return false;
  std::vector<Declaration> declarations;
  std::vector<const Layout*> layouts;
  std::vector<size_t> holders;
  for (const Layout& layout : ranks) {
    declarations.push_back({&*settings, &layout});
    layouts.push_back(&layout);
    holders.push_back(holders.size() % 3);
  }
  const auto plan = MakePlan(declarations, std::move(run));
  if (IsRefused(plan)) return false;
  CheckTiles(*plan, ranks);
  // The ledger can give it back, and the same ranks can go on with it.
  const auto stored = FromProto(ToProto(*plan->definition));
  REQUIRE(stored.ok() && *stored == *plan->definition);
  const auto next = MakePlan(declarations, plan->definition);
  REQUIRE(next.ok() && next->definition == plan->definition);

  const Manifest& manifest = plan->definition->manifest;
  const Placement placement = PlaceOnHolders(*plan, layouts, holders);
  for (const Holding& holding : placement.holdings)
    CheckHolding(manifest, holding);
  return RunLoad(manifest, placement.holdings, wanted);
}

bool Run(std::string_view bytes) {
  Input input(bytes);
  const auto sent = FromProto(Parse<v1::Definition>(input.Part()));
  const std::string second = input.Part();
  const std::string third = input.Part();
  if (input.rest().empty()) {
    return !IsRefused(sent) &&
           RunTransfer(sent->manifest, Parse<v1::Holding>(second),
                       Parse<v1::Move>(third));
  }
  std::vector<Layout> ranks;
  while (!input.rest().empty()) {
    const auto layout = FromProto(Parse<v1::Layout>(input.Part()));
    if (IsRefused(layout)) return false;
    REQUIRE(FromProto(ToProto(*layout)) == layout);
    ranks.push_back(*layout);
  }
  return RunStep(
      IsRefused(sent) ? nullptr : std::make_shared<Definition>(*sent),
      Parse<v1::Join>(second), ranks, Parse<v1::Layout>(third));
}

const bool registered = Register({"manifest", Seeds, Run});

}  // namespace
}  // namespace unstick::fuzz::manifest
