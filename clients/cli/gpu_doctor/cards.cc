// The driver, and how the GPUs are set up.
#include <algorithm>
#include <cstdlib>

#include "base/text.h"
#include "clients/cli/gpu_doctor/checks.h"
#include "gpu/cost.h"
#include "gpu/readiness.h"
#include "kernels/core/reference.h"

namespace unstick::cli {
namespace {

using Verdict = Finding::Verdict;

const char* FixForNoGpu(const absl::Status& error) {
  if (!absl::IsNotFound(error)) {
    return "see whether `nvidia-smi` works. After the driver is updated, the "
           "machine must be restarted";
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it.
  return std::getenv("CUDA_VISIBLE_DEVICES") != nullptr
             ? "unset CUDA_VISIBLE_DEVICES, or have it name a GPU that "
               "`nvidia-smi -L` lists"
             : "ask the scheduler for a GPU, or start the container with "
               "--gpus";
}

// As a sidecar reads its neighbour's versions.
absl::Status ReadPeer(gpu::Gpu& reader, gpu::Gpu& owner) {
  std::vector<uint32_t> words(1 << 16);
  for (uint32_t i = 0; i < words.size(); ++i) words[i] = LaneWeight(i);
  const std::span bytes = std::as_bytes(std::span(words));
  ASSIGN_OR_RETURN(const auto memory, owner.Allocate(bytes.size()));
  const CopyJob fill = {bytes.data(), memory->data(), bytes.size()};
  RETURN_IF_ERROR(
      owner.Copy({&fill, 1}, gpu::Direction::kToGpu, kCheckSeconds));
  ASSIGN_OR_RETURN(
      const auto mapped,
      reader.Import(memory->fd(), memory->size(), /*writable=*/false));
  PassJob job = {.strip = {0, bytes.size() / 2},
                 .dtype = Dtype::kUint16,
                 .source = bytes.data()};
  const Tally expected = ReferencePass(job, {});
  job.source = mapped->data();
  ASSIGN_OR_RETURN(const auto found,
                   reader.RunPass({&job, 1}, {}, kCheckSeconds));
  return found[0] == expected
             ? absl::OkStatus()
             : WrongBits("other bytes arrive than were written");
}

}  // namespace

Finding CheckGpuDriver() {
  const absl::StatusOr<int> version = gpu::DriverVersion();
  if (!version.ok()) {
    return Failed(
        "driver", version.status(),
        gpu::BuildVersion() == 0
            ? "install a wheel from `make wheel`, or build with a CUDA toolkit"
            : fmt::format("on a machine with an NVIDIA GPU, install a driver "
                          "from {} on. "
                          "Start a container with --gpus, or ask the scheduler "
                          "for a GPU",
                          gpu::OldestDriver(gpu::BuildVersion())));
  }
  const absl::StatusOr<int> count = gpu::CountCards();
  const absl::Status fits = gpu::CheckDriver(*version, gpu::BuildVersion());
  Finding finding = {
      "driver", Verdict::kOk,
      fmt::format("runs CUDA {}, and shows {}. Unstick was built with CUDA {}",
                  gpu::CudaRelease(*version), Counted(count.value_or(0), "GPU"),
                  gpu::CudaRelease(gpu::BuildVersion()))};
  if (!count.ok()) {
    finding = Failed("driver", count.status(), FixForNoGpu(count.status()));
  } else if (!fits.ok()) {
    finding = Failed("driver", fits);
  }
  finding.figures = {{"driver_cuda", gpu::CudaRelease(*version)},
                     {"build_cuda", gpu::CudaRelease(gpu::BuildVersion())},
                     {"gpus", count.value_or(0)}};
  return finding;
}

std::vector<Finding> CheckCard(const gpu::Card& card) {
  const auto judge = [](const char* check, const absl::Status& status,
                        std::string seen) {
    return status.ok() ? Finding{check, Verdict::kOk, std::move(seen)}
                       : Failed(check, status);
  };
  Finding model =
      judge("card", gpu::CheckArchitecture(card),
            fmt::format("{}, sm_{}, {}", card.name, card.architecture,
                        FormatBytes(card.memory)));
  model.figures = {{"name", card.name},
                   {"uuid", card.uuid},
                   {"architecture", card.architecture},
                   {"memory", card.memory}};
  Finding mig = judge("MIG", gpu::CheckWholeGpu(card), "off");
  if (card.mig) mig.verdict = Verdict::kNote;
  return {model,
          judge("compute mode", gpu::CheckComputeMode(card),
                card.compute_mode == gpu::ComputeMode::kDefault
                    ? "default"
                    : "exclusive to the MPS server"),
          mig,
          {"MPS", card.mps ? Verdict::kNote : Verdict::kOk,
           card.mps ? "on. A link tries an abort before it ends, but a process "
                      "that is killed can still harm the server's other clients"
                    : "off, so processes take turns"}};
}

Finding CheckPeers(std::span<gpu::Gpu* const> gpus) {
  if (gpus.size() > 1 && gpus[0]->card().mig) {
    return {"peer access", Verdict::kNote,
            "MIG instances have none, and no links either",
            "give each job one instance, and one sidecar: unstick host "
            "--devices cuda:0"};
  }
  std::vector<std::string> apart;
  for (gpu::Gpu* reader : gpus) {
    for (gpu::Gpu* owner : gpus) {
      if (reader == owner) continue;
      const std::string pair =
          fmt::format("cuda:{} cannot read cuda:{}", reader->card().ordinal,
                      owner->card().ordinal);
      if (!gpu::CanReadPeer(reader->card().ordinal, owner->card().ordinal)
               .value_or(false)) {
        apart.push_back(pair);
      } else if (const absl::Status read = ReadPeer(*reader, *owner);
                 !read.ok()) {
        return Failed(
            "peer access", WithContext(pair, read),
            "have the administrator turn off the IOMMU or PCIe ACS, or check "
            "the fabric "
            "manager. Until then, start the sidecars with --within-host link");
      }
    }
  }
  if (apart.empty()) {
    return {"peer access", Verdict::kOk,
            gpus.size() > 1 ? "each GPU has read every other's memory"
                            : "there is no second GPU"};
  }
  return {"peer access", Verdict::kNote,
          JoinSome(apart) + ", so NCCL must carry the weights between them",
          "start the sidecars with --within-host link, so that NCCL takes its "
          "memory at the start"};
}

Finding CheckCost(const Job& job, std::optional<Room> room) {
  const uint64_t copy =
      job.holds_on_gpu ? CeilDiv(job.served_bytes, job.ranks) : 0;
  const uint64_t chunk =
      job.chunk_size > 0 ? job.chunk_size : gpu::kDefaultChunkBytes;
  const gpu::Demand demand = {
      gpu::kUsualCopies * copy,
      std::min(2 * CeilDiv(job.served_bytes, job.ranks), chunk)};
  const uint64_t usual = demand.versions + demand.ring + gpu::kContextBytes;
  const std::string ranks = "with " + Counted(job.ranks, "trainer rank");
  Finding finding = {
      "checkpoint", room ? Verdict::kOk : Verdict::kNote,
      fmt::format("{}, each takes {} of its GPU: {} for two versions, {} for "
                  "the ring, and "
                  "an estimated {} for a context. Add {} while an engine lags, "
                  "and an estimated {} "
                  "for the link between hosts",
                  ranks, FormatBytes(usual), FormatBytes(demand.versions),
                  FormatBytes(demand.ring), FormatBytes(gpu::kContextBytes),
                  FormatBytes(copy), FormatBytes(gpu::kLinkBytes))};
  // This process's context stands in for the sidecar's.
  absl::Status fits =
      room ? gpu::CheckFits(demand, room->free) : absl::OkStatus();
  const uint64_t budgeted = demand.versions + copy + chunk;
  if (fits.ok() && room && copy > 0 &&
      budgeted > gpu::DefaultBudget(room->memory)) {
    fits = Exhausted(
        "a sidecar sets {} aside, for three versions and a whole chunk, and "
        "its default budget is {}: "
        "start the sidecars with --hold host (UNSTICK_HOLD=host), or a larger "
        "--memory-budget",
        FormatBytes(budgeted), FormatBytes(gpu::DefaultBudget(room->memory)));
  }
  if (!fits.ok()) finding = Failed("checkpoint", WithContext(ranks, fits));
  finding.figures = {{"served_bytes", job.served_bytes},
                     {"ranks", job.ranks},
                     {"usual_bytes", usual},
                     {"most_bytes", usual + copy + gpu::kLinkBytes}};
  return finding;
}

}  // namespace unstick::cli
