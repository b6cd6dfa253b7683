#include "bridge/sidecar/descriptions.h"

#include "proto/convert.h"

namespace unstick {
namespace {

absl::Status AskForTheRest(Lease& lease, bool with_files,
                           const Descriptions::Ask& ask) {
  v1::ConnectSubscriberRequest request;
  request.mutable_describe()->set_definition(lease.definition == nullptr);
  request.mutable_describe()->set_files(with_files);
  request.mutable_describe()->set_digests(true);
  ASSIGN_OR_RETURN(const v1::ConnectSubscriberResponse answer, ask(request));
  if (lease.definition == nullptr) {
    ASSIGN_OR_RETURN(Definition sent, FromProto(answer.definition()));
    lease.definition = std::make_shared<const Definition>(std::move(sent));
  }
  ASSIGN_OR_RETURN(std::vector<Digest> digests,
                   FromBytes<Digest>(
                       answer.digests(),
                       lease.definition->manifest.tensors().size(), "digests"));
  lease.tensor_digests =
      std::make_shared<const std::vector<Digest>>(std::move(digests));
  return absl::OkStatus();
}

}  // namespace

absl::Status Descriptions::Fill(Lease& lease, bool with_files, const Ask& ask) {
  {
    const MutexLock lock(mutex_);
    // Whoever asks is answered, or loses the coordinator.
    mutex_.Await([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return !asking_.contains(lease.run);
    });
    lease.definition =
        definitions_[{lease.definition_number, with_files}].lock();
    lease.tensor_digests = digests_[lease.draft].lock();
    if (lease.definition != nullptr && lease.tensor_digests != nullptr)
      return absl::OkStatus();
    asking_.insert(lease.run);
  }
  absl::Status status = AskForTheRest(lease, with_files, ask);
  const MutexLock lock(mutex_);
  asking_.erase(lease.run);
  mutex_.NotifyAll();
  definitions_[{lease.definition_number, with_files}] = lease.definition;
  digests_[lease.draft] = lease.tensor_digests;
  const auto unused = [](const auto& entry) { return entry.second.expired(); };
  std::erase_if(definitions_, unused);
  std::erase_if(digests_, unused);
  return status;
}

}  // namespace unstick
