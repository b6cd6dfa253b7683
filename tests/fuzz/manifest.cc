// The messages of a step and a load, as parts: the run's Definition, a Join,
// the Layout that is wanted, and then each rank's. With no ranks, the second
// and third are Holdings: a buffer, and cells to take out of it.
#include <set>

#include "model/cells.h"
#include "model/geometry.h"
#include "model/load_plan.h"
#include "model/schedule.h"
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
    const Holding cells = {{{1, FlatRange{2, 1}, 0}, holding.extents[0]}};
    seeds.push_back(JoinParts({ToProto(run).SerializeAsString(),
                               ToProto(holding).SerializeAsString(),
                               ToProto(cells).SerializeAsString()}));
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

// Much that the limits allow is too slow here.
bool IsQuickToRoute(const Manifest& manifest, const Holding& holding,
                    std::span<const Want> wants) {
  uint64_t pieces = 0;
  for (const Want& want : wants) {
    for (const Extent& extent : holding.extents) {
      if (extent.tensor != want.tensor) continue;
      pieces += CountOverlaps(manifest.tensors()[want.tensor].shape,
                              extent.region, *want.region);
      if (pieces > 1000) return false;
    }
  }
  return true;
}

bool IsQuickToPlan(const Manifest& manifest, std::span<const Holding> holdings,
                   const Holding& slices) {
  std::map<size_t, std::vector<Claim>> claims;
  for (const Extent& extent : slices.extents) {
    claims[extent.tensor].push_back({&extent, 0, true});
  }
  for (const Holding& holding : holdings) {
    for (const Extent& extent : holding.extents) {
      claims[extent.tensor].push_back({&extent, 0, false});
    }
  }
  uint64_t work = kMaxCutsPerSchedule - 2000;
  return std::ranges::all_of(claims, [&](const auto& entry) {
    return ForEachCell(manifest.tensors()[entry.first].shape, entry.second,
                       work, [](const Box&, auto) { return absl::OkStatus(); })
        .ok();
  });
}

bool RunTransfer(const Manifest& manifest, const v1::Holding& held,
                 const v1::Holding& asked) {
  const auto holding = FromProto(held, manifest);
  const auto cells = FromProto(asked, manifest);
  if (IsRefused(holding) || IsRefused(cells)) return false;
  CheckHolding(manifest, *holding);
  if (!IsQuickToRoute(manifest, *holding, WantsOf(*cells))) return true;
  const auto moves = RouteCells(manifest, *holding, *cells);
  if (IsRefused(moves)) return false;
  for (const Move& move : *moves) CheckMove(move, holding->size, cells->size);
  return true;
}

// The shards that are no replicas hold each element once.
void CheckTiles(const ShardPlan& plan, const std::vector<Layout>& ranks) {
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
using Elements = std::map<uint64_t, Element>;

// Empty unless the model is small.
Elements ElementsByOffset(const Manifest& manifest, const Holding& holding) {
  Elements elements;
  if (manifest.served_bytes() > kSmallModelBytes) return elements;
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

// Each element of the move goes from `stored` to a place that was empty: in its
// bucket, or else in its slice.
void Follow(const Move& move, const Elements& stored, bool to_bucket,
            Elements& to) {
  const Piece& piece = move.piece;
  for (uint64_t i = 0; !stored.empty() && i < move.strip.count(); ++i) {
    const uint64_t row = i / piece.length;
    const uint64_t column = i % piece.length;
    const Element element =
        stored.at(piece.buffer_offset +
                  (row * piece.buffer_stride + column) * move.element_size);
    REQUIRE(element.second ==
            move.strip.first + row * move.strip.stride + column);
    const uint64_t place =
        to_bucket ? move.bucket_offset + i * move.element_size
                  : piece.slice_offset + row * piece.slice_stride + column;
    REQUIRE(to.emplace(place, element).second);
  }
}

// Its pieces, packed at the source, are its cells.
void CheckBundle(const Manifest& manifest, const Holding& source,
                 const Bundle& bundle) {
  CheckHolding(manifest, bundle.cells);
  if (!IsQuickToRoute(manifest, source, WantsOf(bundle.cells))) return;
  const auto moves = RouteCells(manifest, source, bundle.cells);
  REQUIRE(moves.ok());
  const Elements stored = ElementsByOffset(manifest, source);
  Elements packed;
  uint64_t bytes = 0;
  for (uint64_t at = 0; at < bundle.cells.size; at += bundle.piece_size) {
    for (const Move& move : MovesInto(*moves, {at, bundle.piece_size})) {
      REQUIRE(move.bucket_offset >= at);
      CheckMove(move, source.size,
                std::min(at + bundle.piece_size, bundle.cells.size));
      Follow(move, stored, /*to_bucket=*/true, packed);
      bytes += move.bytes();
    }
  }
  for (const Move& move : *moves) bytes -= move.bytes();
  REQUIRE(bytes == 0 && packed == ElementsByOffset(manifest, bundle.cells));
}

// Every wanted element is copied once, from where it lies.
bool CheckLoad(const Manifest& manifest, const Holding& own,
               const Holding& copy, std::span<const Want> wants) {
  if (!IsQuickToRoute(manifest, own, wants) ||
      !IsQuickToRoute(manifest, copy, wants)) {
    return true;
  }
  const auto plan = PlanLoad(manifest, own, copy, wants);
  if (IsRefused(plan)) return false;
  REQUIRE(plan->staged.empty());
  std::vector<Elements> slices(wants.size());
  std::vector<uint64_t> counts(wants.size());
  for (const auto& [holding, moves] :
       {std::pair(&own, &plan->from_own), std::pair(&copy, &plan->from_copy)}) {
    const Elements stored = ElementsByOffset(manifest, *holding);
    for (const Move& move : *moves) {
      CheckMove(move, holding->size, move.bytes());
      Follow(move, stored, /*to_bucket=*/false, slices[move.piece.slice]);
      counts[move.piece.slice] += move.strip.count();
    }
  }
  for (const Want& want : wants) {
    REQUIRE(counts[want.slice] == ElementCount(*want.region));
    if (manifest.served_bytes() > kSmallModelBytes) continue;
    uint64_t position = 0;
    for (uint64_t index :
         IndicesOf(manifest.tensors()[want.tensor].shape, *want.region)) {
      REQUIRE(slices[want.slice].at(position++) == Element(want.tensor, index));
    }
  }
  return true;
}

bool RunLoad(const Manifest& manifest, std::span<const Holding> holdings,
             const v1::Layout& asked) {
  const auto wanted =
      asked.shards().empty() ? WholeModel(manifest) : FromProto(asked);
  if (IsRefused(wanted)) return false;
  const auto tensors = MatchSlices(manifest, *wanted);
  if (IsRefused(tensors)) return false;
  std::vector<Want> wants;
  uint64_t elements = 0;
  for (const Shard& slice : wanted->shards) {
    wants.push_back({wants.size(), (*tensors)[wants.size()], &slice.region});
    elements += ElementCount(slice.region);
  }

  // Two sidecars to a host. The receiver's may be one of the holders.
  std::vector<Source> sources;
  sources.reserve(holdings.size());
  for (size_t i = 0; i < holdings.size(); ++i) {
    sources.push_back({{i, i / 2}, &holdings[i]});
  }
  const size_t sidecar = elements % (holdings.size() + 2);
  const Holding own = sidecar < holdings.size() ? holdings[sidecar] : Holding();
  const Holding slices = SlicesToReceive(manifest, own, wants);
  if (!IsQuickToPlan(manifest, holdings, slices)) return true;
  const Receiver receiver = {{sidecar, sidecar / 2, 1}, &slices};
  const auto schedule =
      PlanSchedule(manifest, sources, {&receiver, 1},
                   kSmallestBucket + RoundUp(slices.size / 8, 64));
  REQUIRE(schedule.ok());
  for (const Bundle& bundle : schedule->bundles) {
    CheckBundle(manifest, holdings[bundle.source], bundle);
  }
  const Holding copy = CopyOf(*schedule, 0);
  REQUIRE(copy.size == schedule->sizes[0]);
  return CheckLoad(manifest, own, copy, wants);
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
  const auto plan = PlanShards(declarations, std::move(run));
  if (IsRefused(plan)) return false;
  CheckTiles(*plan, ranks);
  // The ledger can give it back, and the same ranks can go on with it.
  const auto stored = FromProto(ToProto(*plan->definition));
  REQUIRE(stored.ok() && *stored == *plan->definition);
  const auto next = PlanShards(declarations, plan->definition);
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
                       Parse<v1::Holding>(third));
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
