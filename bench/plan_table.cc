// What one sync of a large model would move and hold, by the real planner.
#include <absl/flags/flag.h>
#include <absl/flags/parse.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <string>
#include <vector>

#include "base/text.h"
#include "bench/shapes.h"
#include "bridge/transport/rules.h"
#include "model/routes.h"

ABSL_FLAG(uint64_t, layers, 1000, "Cut each model off after this many layers");
ABSL_FLAG(bool, symmetry, true, "Plan one engine, and reuse its routes");

namespace unstick::bench {
namespace {

// The defaults on a GPU, as docs/gpu.md lists them.
constexpr uint64_t kCopies = 3;
constexpr uint64_t kRingSize = 512 << 20;
constexpr uint64_t kBucketSize = 64 << 20;
constexpr uint64_t kReceivingBuckets = 3;

// The trainer has the first GPUs, and the engines the last.
struct Job {
  const char* name;
  Model (*model)(uint64_t most_layers);
  uint64_t gpus;
  Parallelism trainer;
  uint64_t engines;
  Parallelism engine;

  uint64_t engine_size() const {
    return std::max(engine.ranks, engine.expert_ranks);
  }
  uint64_t GpuOf(uint64_t which, uint64_t rank) const {
    return gpus - (engines - which) * engine_size() + rank;
  }
};

constexpr Job kJobs[] = {
    {"Llama 2", Llama2Of7B, 8, {8}, 4, {2}},
    {"Llama 2", Llama2Of7B, 8, {4}, 2, {2}},
    {"Llama 3", Llama3Of70B, 64, {64}, 8, {8}},
    {"Llama 3", Llama3Of70B, 64, {32}, 4, {8}},
    {"DeepSeek-V3", DeepSeekV3, 256, {256, 64}, 8, {8, 32}},
    {"DeepSeek-V3", DeepSeekV3, 256, {128, 64}, 4, {8, 32}},
};

// One sidecar's, in bytes.
struct Usage {
  uint64_t sent = 0;
  uint64_t received = 0;
  uint64_t from_one = 0;  // The most from any one holder.
  uint64_t memory = 0;
};

class Calculation {
 public:
  explicit Calculation(const Job& job)
      : job_(job),
        model_(job.model(absl::GetFlag(FLAGS_layers))),
        usage_(job.gpus) {}

  absl::StatusOr<std::string> Run() {
    RETURN_IF_ERROR(Publish());
    for (uint64_t rank = 0; rank < job_.engine_size(); ++rank) Load(rank);
    for (Usage& usage : usage_) {
      if (usage.sent > 0) usage.memory += kTransfersInFlight * kBucketSize;
    }
    return Row();
  }

 private:
  const Manifest& manifest() const { return definition_->manifest; }

  absl::Status Publish() {
    const Settings settings;
    std::vector<Layout> layouts(job_.trainer.ranks);
    std::vector<const Layout*> pointers;
    std::vector<Declaration> declarations;
    for (size_t rank = 0; rank < layouts.size(); ++rank) {
      layouts[rank] = TrainerLayout(model_, job_.trainer, rank);
      RETURN_IF_ERROR(CheckLayout(layouts[rank]));
      pointers.push_back(&layouts[rank]);
      declarations.push_back({&settings, &layouts[rank]});
    }
    ASSIGN_OR_RETURN(const Plan plan, MakePlan(declarations, nullptr));
    std::vector<size_t> holder_of_rank(layouts.size());
    std::iota(holder_of_rank.begin(), holder_of_rank.end(), 0);
    definition_ = plan.definition;
    holdings_ = PlaceOnHolders(plan, pointers, holder_of_rank).holdings;
    for (size_t rank = 0; rank < layouts.size(); ++rank) {
      usage_[rank].memory =
          kCopies * holdings_[rank].size +
          std::min(kRingSize, StreamOf(layouts[rank]).back().end());
    }
    return absl::OkStatus();
  }

  // This rank of every engine. No shard has a replica, so there is one holder
  // for each element, and the same slices take the same routes to anyone.
  void Load(uint64_t rank) {
    const Layout slices = EngineLayout(model_, job_.engine, rank);
    const bool symmetry = absl::GetFlag(FLAGS_symmetry);
    std::vector<Bucket> buckets;
    for (uint64_t engine = 0; engine < job_.engines; ++engine) {
      const uint64_t gpu = job_.GpuOf(engine, rank);
      if (engine == 0 || !symmetry) buckets = BucketsFor(slices, gpu);
      Count(buckets, gpu);
    }
  }

  std::vector<Bucket> BucketsFor(const Layout& slices, uint64_t gpu) const {
    std::vector<Want> wants;
    for (const Shard& slice : slices.shards) {
      if (const std::optional<size_t> tensor = manifest().Find(slice.name)) {
        wants.push_back({wants.size(), *tensor, &slice.region});
      }
    }
    Receiver receiver = {.turn = gpu};
    if (gpu < holdings_.size()) receiver.holder = gpu;
    const std::vector<bool> usable(holdings_.size(), true);
    return FillBuckets(Route(manifest(), holdings_, usable, wants, receiver),
                       std::vector(holdings_.size(), kBucketSize), gpu);
  }

  void Count(const std::vector<Bucket>& buckets, uint64_t gpu) {
    Usage& receiver = usage_[gpu];
    std::vector<uint64_t> from(holdings_.size());
    uint64_t fetches = 0;
    uint64_t slot_size = 0;
    for (const Bucket& bucket : buckets) {
      if (bucket.holder == gpu) continue;  // Read in place.
      usage_[bucket.holder].sent += bucket.size;
      receiver.received += bucket.size;
      from[bucket.holder] += bucket.size;
      slot_size = std::max(slot_size, RoundUp(bucket.size, 64));
      ++fetches;
    }
    receiver.from_one = std::ranges::max(from);
    receiver.memory += std::min(fetches, kReceivingBuckets) * slot_size;
    buckets_ += fetches;
  }

  std::string Most(uint64_t Usage::*field) const {
    return FormatBytes(std::ranges::max(usage_, {}, field).*field);
  }

  std::string Row() const {
    const auto with_experts = [](const char* kind, Parallelism of) {
      return fmt::format("{} {}", kind, of.ranks) +
             (of.expert_ranks > 1 ? fmt::format(", EP {}", of.expert_ranks)
                                  : "");
    };
    return fmt::format(
        "| {}, {:.1f} B | {}, {} | {} | {} of {} | {} | {} | {} | {} | {} |",
        job_.name, static_cast<double>(manifest().served_bytes()) / 2e9,
        job_.gpus, job_.trainer.ranks == job_.gpus ? "shared" : "split",
        with_experts("FSDP", job_.trainer), job_.engines,
        with_experts("TP", job_.engine), Most(&Usage::sent),
        Most(&Usage::received), Most(&Usage::from_one), buckets_,
        Most(&Usage::memory));
  }

  const Job& job_;
  const Model model_;
  std::shared_ptr<const Definition> definition_;
  std::vector<Holding> holdings_;  // By GPU, for the trainer's.
  std::vector<Usage> usage_;       // By GPU.
  uint64_t buckets_ = 0;
};

absl::Status PrintTable() {
  fmt::print(
      "Calculated by the planner, not measured. Sizes are for one sync, and "
      "the largest of any sidecar or pair.\n\n"
      "| model | GPUs | trainer | engines | sent | received | one to another | "
      "buckets in all | peak memory |\n"
      "|---|---|---|---|---|---|---|---|---|\n");
  for (const Job& job : kJobs) {
    ASSIGN_OR_RETURN(const std::string row, Calculation(job).Run());
    fmt::print("{}\n", row);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace unstick::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = unstick::bench::PrintTable();
  if (status.ok()) return 0;
  fmt::print(stderr, "plan_table: {}\n", unstick::MessageOf(status));
  return 2;
}
