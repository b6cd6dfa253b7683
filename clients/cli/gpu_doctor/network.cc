// Starts NCCL as a link would, and compares the network that it chooses with
// what the machine has.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/address.h"
#include "base/library.h"
#include "base/text.h"
#include "clients/cli/gpu_doctor/checks.h"
#include "gpu/nccl.h"
#include "gpu/nccl_log.h"

namespace unstick::cli {
namespace {

// As "mlx5_0:1". libibverbs too looks under SYSFS_PATH.
std::vector<std::string> ActivePorts() {
  namespace fs = std::filesystem;
  const std::string root = Environment("SYSFS_PATH");
  std::vector<std::string> ports;
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator(
           (root.empty() ? "/sys" : root) + "/class/infiniband", absent)) {
    for (const fs::path& port :
         fs::directory_iterator(device / "ports", absent)) {
      std::string state;
      std::getline(std::ifstream(port / "state"), state);
      if (state.ends_with(" ACTIVE"))
        ports.push_back(device.filename().string() + ":" +
                        port.filename().string());
    }
  }
  std::ranges::sort(ports);
  return ports;
}

std::string FixForUnusedPorts() {
  for (const char* setting : {"NCCL_IB_DISABLE", "NCCL_NET", "NCCL_IB_HCA"}) {
    if (const std::string value = Environment(setting);
        !value.empty() && value != "0")
      return fmt::format("unset or correct {}={}", setting, value);
  }
  if (!Library("libibverbs.so.1").status().ok())
    return "install libibverbs1 and ibverbs-providers, or your distribution's "
           "rdma-core";
  return "install ibverbs-providers, and see whether `ibv_devinfo` works. A "
         "container also "
         "needs --device /dev/infiniband and --ulimit memlock=-1";
}

Finding JudgeNetwork(const gpu::NcclNetwork& chosen,
                     const std::vector<std::string>& ports) {
  Finding finding = {
      "network", Finding::Verdict::kOk,
      fmt::format("NCCL uses {}{}{}", chosen.name,
                  chosen.devices.empty() ? "" : ": ", chosen.devices)};
  if (chosen.name.empty()) {
    finding = {"network", Finding::Verdict::kNote,
               "NCCL's log does not say which network it uses"};
  } else if (chosen.name == "Socket" && ports.empty()) {
    finding = {"network", Finding::Verdict::kNote,
               "there is no active InfiniBand or RoCE port, so NCCL uses TCP "
               "between hosts"};
  } else if (chosen.name == "Socket") {
    finding = {
        "network", Finding::Verdict::kFailed,
        "NCCL would use TCP, and leave these ports unused: " + JoinSome(ports),
        FixForUnusedPorts()};
  }
  finding.figures = {{"nccl_network", chosen.name},
                     {"nccl_devices", chosen.devices},
                     {"active_ports", ports}};
  return finding;
}

absl::Status FormGroupOfOne(const gpu::Nccl& nccl, gpu::Gpu& gpu) {
  gpu::Nccl::UniqueId id = {};
  gpu::Nccl::Config config;
  gpu::Nccl::Comm comm = nullptr;
  RETURN_IF_ERROR(nccl.StatusOf("ncclGetUniqueId", nccl.get_unique_id(&id)));
  const auto form = [&](gpu::Stream) {
    return nccl.comm_init_rank_config(&comm, 1, id, 0, &config);
  };
  return nccl.Run(gpu, "ncclCommInitRankConfig", comm, form, 2 * kCheckSeconds);
}

}  // namespace

std::vector<Finding> CheckNccl(const std::string& path, gpu::Gpu* gpu) {
  unsetenv("NCCL_DEBUG_FILE");  // NOLINT(concurrency-mt-unsafe): none reads it.
  gpu::Nccl::KeepBuffersSmall();
  gpu::FollowNcclLog();
  const absl::StatusOr<gpu::Nccl> nccl = gpu::Nccl::Load(path);
  if (!nccl.ok()) {
    Finding missing = Failed("NCCL", nccl.status());
    if (!path.empty()) return {missing};
    missing.verdict = Finding::Verdict::kNote;
    missing.seen += ". GPUs of one host that have peer access need none";
    return {missing};
  }
  Finding library = {"NCCL", Finding::Verdict::kOk,
                     fmt::format("{} at {}", nccl->release, nccl->path)};
  const absl::Status formed =
      gpu != nullptr ? FormGroupOfOne(*nccl, *gpu) : absl::OkStatus();
  const gpu::NcclNetwork chosen = gpu::ReadNcclLog();
  if (!formed.ok()) {
    library = Failed("NCCL", WithContext(library.seen, formed),
                     "give --nccl a library for this driver's release of CUDA. "
                     "With NCCL_DEBUG=INFO, this command shows NCCL's log");
  }
  library.figures = {{"release", nccl->release}, {"path", nccl->path}};
  if (gpu == nullptr || !formed.ok()) return {library};
  return {library, JudgeNetwork(chosen, ActivePorts())};
}

}  // namespace unstick::cli
