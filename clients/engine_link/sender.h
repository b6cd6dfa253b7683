// NCCL rank 0 of a group whose other ranks are an engine's workers. No call
// blocks: each is polled under a deadline.
#ifndef UNSTICK_CLIENTS_ENGINE_LINK_SENDER_H_
#define UNSTICK_CLIENTS_ENGINE_LINK_SENDER_H_

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "gpu/nccl_child.h"

namespace unstick {

class Sender {
 public:
  Sender(gpu::Nccl nccl, gpu::Gpu& gpu, double timeout)
      : nccl_(std::move(nccl)), gpu_(gpu), timeout_(timeout) {
    gpu::LeaveCleanly(nccl_, gpu_, comm_);
  }

  // Returns the group's id at once. Some engines join only when their first
  // update comes, so the group forms in the background.
  absl::StatusOr<std::string> Invite(int ranks);

  // These wait for it to form.
  absl::Status WarmUp();
  absl::Status Broadcast(std::span<std::byte> on_gpu, Dtype dtype);

  // "NCCL 2.28.9 on cuda:0"
  std::string Describe() const;

 private:
  absl::Status AwaitGroup();

  const gpu::Nccl nccl_;
  gpu::Gpu& gpu_;
  const double timeout_;
  gpu::Nccl::Config config_;
  gpu::Nccl::Comm comm_ = nullptr;
  bool formed_ = false;
};

}  // namespace unstick

#endif  // UNSTICK_CLIENTS_ENGINE_LINK_SENDER_H_
