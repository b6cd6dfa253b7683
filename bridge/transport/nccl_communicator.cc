// NCCL, for GPU memory and pinned host memory. No call blocks: each is polled
// under a deadline.
#include <utility>

#include "base/file.h"
#include "bridge/transport/communicator.h"
#include "gpu/nccl_child.h"

namespace unstick {
namespace {

using gpu::Nccl;

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(Nccl nccl, gpu::Gpu& gpu,
                   const v1::LinkCommand::Start& start)
      : nccl_(std::move(nccl)),
        gpu_(gpu),
        rank_(static_cast<int>(start.place().rank())),
        size_(static_cast<int>(start.place().size())),
        greeted_(start.place().greeted().begin(),
                 start.place().greeted().end()),
        timeout_(kFormingTimeouts * start.peer_timeout_seconds()) {
    gpu::LeaveCleanly(nccl_, gpu_, comm_);
  }

  absl::StatusOr<std::vector<std::string>> Endpoints() override {
    if (rank_ != 0) return std::vector<std::string>(size_);
    Nccl::UniqueId id = {};
    RETURN_IF_ERROR(
        nccl_.StatusOf("ncclGetUniqueId", nccl_.get_unique_id(&id)));
    return std::vector(size_, std::string(id.bytes, sizeof(id.bytes)));
  }

  absl::Status Connect(std::span<const std::string> endpoints) override {
    Nccl::UniqueId id = {};
    endpoints[0].copy(id.bytes, sizeof(id.bytes));
    Nccl::Config config;
    // NCCL takes its GPU from the context that is current.
    RETURN_IF_ERROR(Run(
        "ncclCommInitRankConfig",
        [&](gpu::Stream) {
          return nccl_.comm_init_rank_config(&comm_, size_, id, rank_, &config);
        },
        timeout_));
    return Greet();
  }

  std::string Network() override { return gpu::ReadNcclLog().name; }

  absl::StatusOr<LinkBuffer> Map(int fd, uint64_t size, bool on_gpu) override {
    struct Mapped {
      Mapping host;
      std::unique_ptr<gpu::Memory> memory;
    };
    const auto mapped = std::make_shared<Mapped>();
    if (!on_gpu) {
      ASSIGN_OR_RETURN(mapped->host,
                       Mapping::Create(fd, size, /*writable=*/true));
    }
    ASSIGN_OR_RETURN(mapped->memory,
                     on_gpu ? gpu_.Import(fd, size, /*writable=*/true)
                            : gpu_.Pin(mapped->host.bytes()));
    return LinkBuffer(mapped, mapped->memory->data());
  }

  void Carry(std::span<const Transfer> group, Done done) override {
    done(Exchange(group, kRoundSeconds));
  }

 private:
  // A peer may be long in setting up its buffers. The coordinator knows whether
  // a round gets on, and has this process killed if not.
  static constexpr double kRoundSeconds = 24 * 3600;

  // NCCL takes its buffers and loads its kernels at the first transfer, by when
  // an engine may have sized its cache to what was free.
  absl::Status Greet() {
    if (greeted_.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto bytes, gpu_.Allocate(2 * greeted_.size()));
    std::vector<Transfer> group;
    for (const uint32_t peer : greeted_) {
      for (const bool send : {true, false})
        group.push_back({send, peer, {bytes->data() + group.size(), 1}});
    }
    return Exchange(group, timeout_);
  }

  absl::Status Exchange(std::span<const Transfer> group, double timeout) {
    absl::Status posted;
    const absl::Status ended = Run(
        "ncclGroupEnd",
        [&](gpu::Stream stream) {
          posted = nccl_.StatusOf("ncclGroupStart", nccl_.group_start());
          for (const auto& [send, peer, bytes] : group) {
            if (!posted.ok()) break;
            const auto rank = static_cast<int>(peer);
            posted = send ? nccl_.StatusOf(
                                "ncclSend",
                                nccl_.send(bytes.data(), bytes.size(),
                                           Nccl::kUint8, rank, comm_, stream))
                          : nccl_.StatusOf(
                                "ncclRecv",
                                nccl_.recv(bytes.data(), bytes.size(),
                                           Nccl::kUint8, rank, comm_, stream));
          }
          // Half a group would wait for good, and this process is about to end.
          return posted.ok() ? nccl_.group_end() : Nccl::kSuccess;
        },
        timeout);
    return posted.ok() ? ended : posted;
  }

  absl::Status Run(const char* name,
                   const std::function<Nccl::Result(gpu::Stream)>& call,
                   double timeout) {
    return nccl_.Run(gpu_, name, comm_, call, timeout);
  }

  const Nccl nccl_;
  gpu::Gpu& gpu_;
  const int rank_;
  const int size_;
  const std::vector<uint32_t> greeted_;
  const double timeout_;
  Nccl::Comm comm_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> MakeNcclCommunicator(
    const v1::LinkCommand::Start& start) {
  Nccl::KeepBuffersSmall();
  gpu::KeepNcclLogOfChild();
  ASSIGN_OR_RETURN(Nccl nccl, Nccl::Load(start.nccl()));
  ASSIGN_OR_RETURN(gpu::Gpu * gpu, gpu::Gpu::Get(start.gpu()));
  return std::make_unique<NcclCommunicator>(std::move(nccl), *gpu, start);
}

}  // namespace unstick
