// `unstick doctor --gpu`: whether this machine is ready, with no server.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>
#include <utility>

#include "base/mutex.h"
#include "base/text.h"
#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/float_checkpoint.h"
#include "clients/cli/gpu_doctor/checks.h"

namespace unstick::cli {
namespace {

constexpr double kExaminationSeconds = 55;

absl::StatusOr<uint64_t> ServedBytes(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const FloatCheckpoint checkpoint,
                   FloatCheckpoint::Open(arguments.checkpoint,
                                         arguments.settings, arguments.ties));
  for (const std::string& text : checkpoint.warnings()) PrintWarning(text);
  uint64_t bytes = 0;
  for (const Tensor& tensor : checkpoint.manifest().tensors())
    bytes += ElementCount(tensor.shape) *
             (tensor.rounded ? 2 : SizeOf(tensor.dtype));
  return bytes;
}

// It runs in a thread of its own, since a call to a broken driver can hang.
class Examination {
 public:
  void Run(const Arguments& arguments, std::optional<uint64_t> served_bytes) {
    const int count =
        Add({CheckGpuDriver()}) ? gpu::CountCards().value_or(0) : 0;
    for (int ordinal = 0; ordinal < count; ++ordinal) ExamineGpu(ordinal);
    if (served_bytes) {
      Add({CheckCost(
          {*served_bytes,
           arguments.ranks > 0 ? arguments.ranks : std::max(count, 1),
           arguments.holds_on_gpu, arguments.chunk_size},
          room_)});
    }
    Begin("peer access");
    if (!usable_.empty()) Add({CheckPeers(usable_)});
    Begin("NCCL");
    Add(CheckNccl(arguments.nccl, usable_.empty() ? nullptr : usable_[0]));
    Begin("");
  }

  std::vector<Finding> Await(double seconds) {
    const Clock::time_point deadline = After(seconds);
    const MutexLock lock(mutex_);
    while (!under_way_.empty() && Clock::now() < deadline)
      mutex_.Wait(deadline);
    std::vector<Finding> findings = findings_;
    if (!under_way_.empty()) {
      findings.push_back(
          Failed(under_way_,
                 TimedOut("the checks had got no further after {} s", seconds),
                 "give a longer --timeout. If `nvidia-smi` hangs too, look for "
                 "Xid errors in `dmesg`"));
    }
    return findings;
  }

 private:
  void Begin(std::string check) {
    const MutexLock lock(mutex_);
    under_way_ = std::move(check);
    mutex_.NotifyAll();
  }

  // Returns whether none of them failed.
  bool Add(std::vector<Finding> findings, const std::string& gpu = "") {
    for (Finding& finding : findings) finding.gpu = gpu;
    const MutexLock lock(mutex_);
    findings_.insert(findings_.end(), findings.begin(), findings.end());
    return IsReady(findings);
  }

  void ExamineGpu(int ordinal) {
    const std::string name = fmt::format("cuda:{}", ordinal);
    Begin(name);
    const absl::StatusOr<gpu::Card> card = gpu::CardOf(ordinal);
    // Where that fails, a context might take the place of somebody's job.
    if (card.ok() && !Add(CheckCard(*card), name)) return;
    const absl::StatusOr<gpu::Gpu*> gpu = gpu::Gpu::Get(ordinal);
    const absl::Status loaded =
        gpu.ok() ? (*gpu)->LoadKernels(kCheckSeconds) : gpu.status();
    if (!loaded.ok()) {
      Add({Failed("kernels", loaded,
                  absl::IsResourceExhausted(loaded)
                      ? "free some of the GPU's memory: `nvidia-smi` shows who "
                        "has it"
                      : "do not use this GPU. If other programs work on it, "
                        "report this with --json")},
          name);
      return;
    }
    Add({{"kernels", Finding::Verdict::kOk,
          "their bits, digests and counts equal the reference's"}},
        name);
    Add({CheckBandwidth(**gpu)}, name);
    if (const auto free = gpu::FreeMemory(**gpu, kCheckSeconds); free.ok()) {
      const Room least = room_.value_or(Room());
      room_ = {std::min(*free, least.free),
               std::min((*gpu)->card().memory, least.memory)};
      usable_.push_back(*gpu);
    }
  }

  std::vector<gpu::Gpu*> usable_;
  std::optional<Room> room_;

  Mutex mutex_;
  std::string under_way_ ABSL_GUARDED_BY(mutex_) =
      "driver";  // Empty at the end.
  std::vector<Finding> findings_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<int> ExamineGpus(const Arguments& arguments) {
  std::optional<uint64_t> served_bytes;
  if (!arguments.checkpoint.empty()) {
    ASSIGN_OR_RETURN(served_bytes, ServedBytes(arguments));
  }
  // Older releases of NCCL print their number where the report is to go.
  const Descriptor output(dup(STDOUT_FILENO));
  dup2(STDERR_FILENO, STDOUT_FILENO);
  Examination examination;
  std::thread([&] { examination.Run(arguments, served_bytes); }).detach();
  const std::vector<Finding> findings =
      examination.Await(arguments.timeout.value_or(kExaminationSeconds));
  std::fflush(stdout);
  dup2(output.get(), STDOUT_FILENO);
  const absl::Status printed =
      Print(arguments.json ? FindingsJson(findings) : FindingsText(findings));
  if (!printed.ok()) PrintWarning(MessageOf(printed));
  // Shutting the driver or NCCL down can hang too.
  _exit(!printed.ok() ? 1 : IsReady(findings) ? 0 : kAlarmExitCode);
}

}  // namespace unstick::cli
