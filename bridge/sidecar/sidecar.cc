#include "bridge/sidecar/sidecar.h"

#include "base/release.h"
#include "base/text.h"
#include "gpu/cost.h"
#include "model/names.h"
#include "proto/relayed.h"

namespace unstick {

v1::Sidecar Sidecar::Describe() const {
  const v1::Welcome welcome = membership.welcome();
  v1::Sidecar message;
  message.set_id(id);
  message.set_name(welcome.name().empty() ? name : welcome.name());
  message.set_ledger_id(welcome.ledger_id());
  message.set_release(kRelease);
  message.set_device(device.Name());
  message.set_kernel(device.KernelName());
  if (device.card() != nullptr) message.set_gpu(device.card()->uuid);
  message.set_gpu_problem(gpu_problem);
  message.set_buffer_socket(buffer_socket);
  message.set_memory_used(store.BytesInUse() + subscriptions.BytesInUse());
  message.set_memory_budget(store.settings().budget);
  message.set_staging_used(staging.BytesInUse());
  message.set_gpu_used(device.BytesOnGpu());
  message.set_released(staging.released());
  return message;
}

absl::Status Sidecar::ReleaseDevice(const v1::ReleaseDeviceRequest& request,
                                    const Cancelled& cancelled) const {
  RETURN_IF_ERROR(CheckSeconds("the timeout", request.timeout_seconds()));
  staging.SetReleased(!request.reclaim());
  if (request.reclaim()) return store.MoveTo(store.settings().location);
  absl::Status status;
  const bool freed = Poll(After(request.timeout_seconds()), [&] {
    status = store.MoveTo(Location::kHost);
    return !status.ok() ||
           (device.BytesOnGpu() == 0 && !loans.HasLentGpuMemory()) ||
           cancelled() || !staging.released();
  });
  RETURN_IF_ERROR(status);
  // The links follow within moments, unless one is in a transfer.
  if (freed && staging.released() &&
      Poll(After(2), [&] { return links.IsTidy(); })) {
    return absl::OkStatus();
  }
  return TimedOut(
      "{}a step or a load did not let go of {} on the GPU within {} s; "
      "`unstick status` shows whose",
      kRelayedMark, FormatBytes(device.BytesOnGpu()),
      request.timeout_seconds());
}

absl::Status Sidecar::CheckRoom(const std::string& run,
                                const v1::Expected& expected) const {
  constexpr uint64_t kBeyondAnyGpu = uint64_t{1} << 60;  // Against overflow.
  const uint64_t served = std::min(expected.served_bytes(), kBeyondAnyGpu);
  if (device.card() == nullptr) return absl::OkStatus();
  gpu::Demand demand;
  if (store.settings().location == Location::kGpu) {
    const uint64_t usual = gpu::kUsualCopies * served;
    demand.versions = usual - std::min(usual, store.BytesOnGpu(run));
  }
  if (device.LocationFor(expected.gpu()) == Location::kGpu)
    demand.ring = std::min(expected.master_bytes(), gpu_chunk_size);
  ASSIGN_OR_RETURN(const uint64_t free, device.FreeOnGpu());
  RETURN_IF_ERROR(
      WithContext("run " + Quoted(run) + " does not fit on " + Printable(name),
                  gpu::CheckFits(demand, free)));
  return store.CheckBudget(run, served);
}

absl::StatusOr<BufferServer::Ticket> Sidecar::Share(
    const SharedBuffer& buffer, ClientAccess access,
    v1::SharedBuffer& message) const {
  ASSIGN_OR_RETURN(Descriptor descriptor, DescriptorOf(buffer, access));
  BufferServer::Ticket ticket = buffers.Offer(std::move(descriptor));
  message.set_id(buffer.id());
  message.set_ticket(*ticket);
  message.set_size(buffer.size());
  message.set_on_gpu(buffer.location() == Location::kGpu);
  return ticket;
}

absl::Status CheckClient(uint32_t rank, uint32_t world_size,
                         v1::Transport transport) {
  RETURN_IF_ERROR(CheckRank(rank, world_size));
  if (transport != v1::TRANSPORT_SHARED && transport != v1::TRANSPORT_STREAM) {
    return Invalid("the transport must be shared or stream");
  }
  return absl::OkStatus();
}

}  // namespace unstick
