// What one version of a large model would move and hold, by the real planner.
//
// Each GPU has a sidecar. An engine's rank wants what the plug-ins declare: the
// part of each tensor that the engine's loader reads in the dry run. This
// assumes that
// - tensors are published as in the checkpoints, in bfloat16, and all change;
// - the loader narrows a tensor before it copies it, as vLLM's does, so a rank
//   wants its rows or columns of projections and embeddings;
// - every rank wants all of the norms, the routers, the shared experts and the
//   projections into DeepSeek's latent spaces;
// - each routed expert has its own tensors, which only its ranks want.
// The last row publishes fused experts instead, as a live transformers model
// has them. A rank wants the rows that are its own experts.
#include <absl/flags/flag.h>
#include <absl/flags/parse.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <numeric>
#include <string>
#include <vector>

#include "base/text.h"
#include "base/wait.h"
#include "bench/shapes.h"
#include "gpu/cost.h"
#include "model/load_plan.h"
#include "model/schedule.h"

ABSL_FLAG(uint64_t, layers, 1000, "Cut each model off after this many layers");

namespace unstick::bench {
namespace {

// The defaults on a GPU, as docs/gpu.md lists them.
constexpr uint64_t kCopies = 3;
constexpr uint64_t kRingSize = gpu::kDefaultChunkBytes;
constexpr uint64_t kBucketSize = 64 << 20;
// Of its subscribers' slices. It makes do with two if the budget is tight.
constexpr uint64_t kStoredCopies = 3;

constexpr uint64_t kGpusPerHost = 8;
constexpr double kBytesPerSecond = 400e9 / 8;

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
    {"Llama 2", Llama2Of7B, 32, {8}, 12, {2}},
    {"Llama 3", Llama3Of70B, 64, {64}, 8, {8}},
    {"Llama 3", Llama3Of70B, 64, {32}, 4, {8}},
    {"DeepSeek-V3", DeepSeekV3, 256, {256, 64}, 8, {8, 32}},
    {"DeepSeek-V3", DeepSeekV3, 256, {128, 64}, 4, {8, 32}},
    {"DeepSeek-V3, fused", DeepSeekV3Fused, 256, {128}, 4, {8, 32}},
};

// One sidecar's or one host's. Sizes are in bytes.
struct Usage {
  uint64_t sent = 0;  // Over the links, with what it passes on.
  uint64_t received = 0;
  uint64_t gpu_memory = 0;
  uint64_t host_memory = 0;
  uint64_t row_of_slots = 0;  // A piece for each path that starts here.
  bool has_order = false;
};

uint64_t Most(const std::vector<Usage>& all, uint64_t Usage::*field) {
  return std::ranges::max(all, {}, field).*field;
}

// For which the busiest link is busy in one direction.
double BusySeconds(const std::vector<Usage>& all) {
  return static_cast<double>(
             std::max(Most(all, &Usage::sent), Most(all, &Usage::received))) /
         kBytesPerSecond;
}

class Calculation {
 public:
  explicit Calculation(const Job& job)
      : job_(job),
        model_(job.model(absl::GetFlag(FLAGS_layers))),
        usage_(job.gpus) {}

  absl::StatusOr<std::string> Run() {
    RETURN_IF_ERROR(Publish());
    for (uint64_t rank = 0; rank < job_.engine_size(); ++rank) Declare(rank);
    const Clock::time_point start = Clock::now();
    ASSIGN_OR_RETURN(
        const Schedule schedule,
        PlanSchedule(manifest(), sources_, receivers_, kBucketSize));
    const double seconds = SecondsSince(start);
    Count(schedule);
    fmt::print(stderr,
               "{} on {} GPUs: planned in {:.2f} s; the first orders list {} "
               "cells\n",
               job_.name, job_.gpus, seconds, listed_cells_);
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
    ASSIGN_OR_RETURN(const ShardPlan plan, PlanShards(declarations, nullptr));
    std::vector<size_t> holder_of_rank(layouts.size());
    std::iota(holder_of_rank.begin(), holder_of_rank.end(), 0);
    definition_ = plan.definition;
    holdings_ = PlaceOnHolders(plan, pointers, holder_of_rank).holdings;
    for (size_t rank = 0; rank < layouts.size(); ++rank) {
      sources_.push_back({{rank, rank / kGpusPerHost}, &holdings_[rank]});
      usage_[rank].gpu_memory =
          kCopies * holdings_[rank].size +
          std::min(kRingSize, StreamOf(layouts[rank]).back().end());
    }
    return absl::OkStatus();
  }

  // This rank of every engine.
  void Declare(uint64_t rank) {
    const Layout layout = EngineLayout(model_, job_.engine, rank);
    std::vector<Want> wants;
    for (const Shard& slice : layout.shards) {
      if (const std::optional<size_t> tensor = manifest().Find(slice.name)) {
        wants.push_back({wants.size(), *tensor, &slice.region});
      }
    }
    const Holding nothing;
    for (uint64_t engine = 0; engine < job_.engines; ++engine) {
      const uint64_t gpu = job_.GpuOf(engine, rank);
      Holding slices = SlicesToReceive(
          manifest(), gpu < holdings_.size() ? holdings_[gpu] : nothing, wants);
      const auto same = std::ranges::find(slices_, slices);
      receivers_.push_back({{gpu, gpu / kGpusPerHost, 1},
                            same != slices_.end()
                                ? &*same
                                : &slices_.emplace_back(std::move(slices))});
    }
  }

  void Count(const Schedule& schedule) {
    for (size_t i = 0; i < receivers_.size(); ++i) {
      Usage& usage = usage_[receivers_[i].site.sidecar];
      usage.host_memory = kStoredCopies * schedule.sizes[i];
      usage.has_order = true;
    }
    for (const Bundle& bundle : schedule.bundles) {
      for (const Path& path : PathsOf(bundle)) Count(bundle, path);
      listed_cells_ += bundle.cells.extents.size() *
                       (bundle.chain.size() + bundle.mapped.size() +
                        (bundle.chain.empty() ? 0 : 1));
    }
    for (Usage& usage : usage_) {
      if (usage.row_of_slots == 0) continue;
      // As in bridge/relay/piece_relay.cc.
      usage.gpu_memory +=
          usage.row_of_slots *
          std::clamp<uint64_t>(2 * kBucketSize / usage.row_of_slots, 2, 4);
    }
  }

  void Count(const Bundle& bundle, const Path& path) {
    const uint64_t piece = bundle.piece_size;
    uint64_t bytes = 0;
    for (uint64_t at = path.first * piece; at < bundle.cells.size;
         at += path.every * piece) {
      bytes += std::min(piece, bundle.cells.size - at);
    }
    from_trainers_ += bytes;
    Usage* sender = &usage_[sources_[bundle.source].site.sidecar];
    sender->row_of_slots += piece;
    sender->has_order = true;
    for (const size_t stop : path.stops) {
      sender->sent += bytes;
      sender = &usage_[receivers_[bundle.chain[stop].receiver].site.sidecar];
      sender->received += bytes;
    }
  }

  std::string Row() const {
    std::vector<Usage> hosts(job_.gpus / kGpusPerHost);
    for (size_t gpu = 0; gpu < usage_.size(); ++gpu) {
      hosts[gpu / kGpusPerHost].sent += usage_[gpu].sent;
      hosts[gpu / kGpusPerHost].received += usage_[gpu].received;
    }
    const auto model_bytes = static_cast<double>(manifest().served_bytes());
    const auto with_experts = [](const char* kind, Parallelism of) {
      return fmt::format("{} {}", kind, of.ranks) +
             (of.expert_ranks > 1 ? fmt::format(", EP {}", of.expert_ranks)
                                  : "");
    };
    return fmt::format(
        "| {}, {:.1f} B | {}, {} | {} | {} of {} | {:.2f} | {} | {} | {} | {} "
        "| {} | {:.3f} s | {:.3f} s |",
        job_.name, model_bytes / 2e9, job_.gpus,
        job_.trainer.ranks == job_.gpus ? "shared" : "split",
        with_experts("FSDP", job_.trainer), job_.engines,
        with_experts("TP", job_.engine),
        static_cast<double>(from_trainers_) / model_bytes,
        FormatBytes(Most(hosts, &Usage::sent)),
        FormatBytes(Most(hosts, &Usage::received)),
        2 * std::ranges::count(usage_, true, &Usage::has_order),
        FormatBytes(Most(usage_, &Usage::gpu_memory)),
        FormatBytes(Most(usage_, &Usage::host_memory)), BusySeconds(hosts),
        BusySeconds(usage_));
  }

  const Job& job_;
  const Model model_;
  std::shared_ptr<const Definition> definition_;
  std::vector<Holding> holdings_;  // By GPU, for the trainer's.
  std::deque<Holding> slices_;     // The distinct ones.
  std::vector<Source> sources_;
  std::vector<Receiver> receivers_;
  std::vector<Usage> usage_;  // By GPU.
  uint64_t from_trainers_ = 0;
  uint64_t listed_cells_ = 0;  // In all sidecars' duties.
};

absl::Status PrintTable() {
  fmt::print(
      "Calculated by the planner, not measured. Figures are for one version, "
      "with 8 GPUs to a host, and the largest of any host or sidecar. Messages "
      "are the round's orders and answers. Times are those of the busiest link "
      "alone, at 400 Gbit/s each way for each host, or for each GPU.\n\n"
      "| model | GPUs | trainer | engines | models that the trainers send | "
      "a host sends | a host takes in | messages | a sidecar's GPU memory | "
      "its host memory | 400 Gbit/s a host | 400 Gbit/s a GPU |\n"
      "|---|---|---|---|---|---|---|---|---|---|---|---|\n");
  for (const Job& job : kJobs) {
    ASSIGN_OR_RETURN(const std::string row, Calculation(job).Run());
    fmt::print("{}\n", row);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace unstick::bench

// NOLINTNEXTLINE(bugprone-exception-escape): a variant that lost its value.
int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = unstick::bench::PrintTable();
  if (status.ok()) return 0;
  fmt::print(stderr, "plan_table: {}\n", unstick::MessageOf(status));
  return 2;
}
