#include "clients/engine_link/engine_link_process.h"

#include <unistd.h>

#include <cstdlib>
#include <optional>

#include "base/child.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "clients/cpp/subscriber.h"
#include "clients/engine_link/checksums.h"
#include "clients/engine_link/choose_gpu.h"
#include "clients/engine_link/sender.h"
#include "model/selection.h"
#include "proto/convert.h"

namespace unstick {
namespace {

using Command = v1::EngineLinkCommand;
using Tensors = google::protobuf::RepeatedPtrField<Command::Tensor>;

constexpr uint64_t kAlignment = 256;

// Tensors side by side in one buffer.
class Shelf {
 public:
  static absl::StatusOr<Shelf> Of(const Tensors& tensors) {
    Shelf shelf;
    uint64_t end = 0;
    for (const Command::Tensor& tensor : tensors) {
      const std::optional<Dtype> dtype = DtypeFromNumber(tensor.dtype());
      if (!dtype) return Internal("a link was given an unknown dtype");
      const uint64_t size = SizeOf(*dtype);
      for (const Command::Part& part : tensor.parts()) {
        TargetTensor target = {part.tensor(), *dtype, ShapeOf(part.shape())};
        target.region = Box{ShapeOf(part.offset()), ShapeOf(part.extent())};
        for (const uint64_t stride : part.strides())
          target.strides.push_back(static_cast<int64_t>(stride * size));
        shelf.targets_.push_back(std::move(target));
        shelf.target_offsets_.push_back(end + part.start() * size);
      }
      shelf.slots_.push_back(
          {*dtype, end, ElementCount(ShapeOf(tensor.shape())) * size});
      end += RoundUp(shelf.slots_.back().size, kAlignment);
    }
    shelf.size_ += end;
    return shelf;
  }

  uint64_t size() const { return size_; }
  // The slices of the run's tensors that fill it.
  const std::vector<TargetTensor>& targets() const { return targets_; }

  void PlaceAt(std::byte* buffer, int gpu) {
    buffer_ = buffer;
    for (size_t i = 0; i < targets_.size(); ++i) {
      targets_[i].data = buffer + target_offsets_[i];
      targets_[i].gpu = gpu;
    }
  }

  std::span<std::byte> bytes(size_t i) const {
    return {buffer_ + slots_[i].offset, slots_[i].size};
  }
  Dtype dtype(size_t i) const { return slots_[i].dtype; }

 private:
  struct Slot {
    Dtype dtype;
    uint64_t offset;
    uint64_t size;
  };

  static Shape ShapeOf(
      const google::protobuf::RepeatedField<uint64_t>& numbers) {
    return {numbers.begin(), numbers.end()};
  }

  std::vector<Slot> slots_;
  std::vector<TargetTensor> targets_;
  std::vector<uint64_t> target_offsets_;
  std::byte* buffer_ = nullptr;
  uint64_t size_ = kAlignment;  // Never 0, which cannot be allocated.
};

class EngineLinkProcess {
 public:
  absl::Status Serve() {
    while (true) {
      ASSIGN_OR_RETURN(
          const Packet packet,
          ReceivePacket(kEngineLinkSocket, kLongestEngineLinkPacket));
      Command command;
      // An empty packet means that the coordinator has closed the link.
      if (packet.text.empty() || !command.ParseFromString(packet.text) ||
          command.has_start() == (sender_ != nullptr)) {
        return Internal("a link was given a command out of order");
      }
      v1::EngineLinkReport report;
      report.set_answered(true);
      RETURN_IF_ERROR(Obey(command, report));
      RETURN_IF_ERROR(
          SendPacket(kEngineLinkSocket, report.SerializeAsString()));
    }
  }

 private:
  absl::Status Obey(const Command& command, v1::EngineLinkReport& report) {
    if (command.has_start()) return Start(command.start(), report);
    if (command.has_stage()) return Stage(command.stage());
    if (command.has_hash()) return Hash(command.hash(), report);
    return command.has_warm_up() ? sender_->WarmUp() : Broadcast();
  }

  absl::Status Start(const Command::Start& start,
                     v1::EngineLinkReport& report) {
    for (const auto& [name, value] : start.environment()) {
      setenv(name.c_str(), value.c_str(), /*replace=*/0);
    }
    unsetenv("NCCL_COMM_BLOCKING");  // It would override what we ask for.
    gpu::KeepNcclLogOfChild();
    const ConnectOptions connect = {.address = start.address(),
                                    .timeout = start.timeout_seconds()};
    ASSIGN_OR_RETURN(const int ordinal, ChooseGpu(connect));
    ASSIGN_OR_RETURN(gpu::Nccl nccl, gpu::Nccl::Load(start.nccl()));
    ASSIGN_OR_RETURN(gpu_, gpu::Gpu::Get(ordinal));
    // Loading a module waits for the GPU, so it comes before any collective.
    RETURN_IF_ERROR(gpu_->LoadKernels(start.timeout_seconds()));
    ASSIGN_OR_RETURN(subscriber_, Subscriber::Connect({.connect = connect,
                                                       .run = start.run(),
                                                       .name = start.name()}));
    ASSIGN_OR_RETURN(const auto connection, Connection::Open(connect));
    ASSIGN_OR_RETURN(const v1::GetRunResponse run,
                     connection->GetRun(start.run()));
    ASSIGN_OR_RETURN(const Definition definition, FromProto(run.definition()));
    whole_model_ = WholeModel(definition.manifest);
    RETURN_IF_ERROR(subscriber_->Declare(whole_model_));
    sender_ = std::make_unique<Sender>(std::move(nccl), *gpu_,
                                       start.timeout_seconds());
    report.set_description(sender_->Describe());
    ASSIGN_OR_RETURN(*report.mutable_unique_id(),
                     sender_->Invite(static_cast<int>(start.ranks())));
    return absl::OkStatus();
  }

  absl::Status Fill(const Shelf& shelf, uint64_t version) {
    return subscriber_
        ->LoadInto(shelf.targets(), {.version = version, .part = true})
        .status();
  }

  absl::Status Stage(const Command::Stage& stage) {
    staged_ = stage.tensors();
    ASSIGN_OR_RETURN(shelf_, Shelf::Of(staged_));
    if (staging_ != nullptr &&
        (staged_.empty() || staging_->size() < shelf_.size())) {
      staging_ = nullptr;
    }
    if (staged_.empty()) {
      // This ends the lease of the parts. If the run has changed, the sidecar
      // goes by those parts from now on.
      if (!subscriber_->Declare(whole_model_).ok()) whole_model_ = {};
      return absl::OkStatus();
    }
    if (staging_ == nullptr) {
      ASSIGN_OR_RETURN(staging_, gpu_->Allocate(shelf_.size()));
    }
    shelf_.PlaceAt(staging_->data(), gpu_->card().ordinal);
    return Fill(shelf_, stage.version());
  }

  absl::Status Broadcast() {
    for (int i = 0; i < staged_.size(); ++i) {
      for (uint32_t copy = 0; copy < staged_[i].copies(); ++copy) {
        RETURN_IF_ERROR(
            WithContext("tensor " + Quoted(staged_[i].name()),
                        sender_->Broadcast(shelf_.bytes(i), shelf_.dtype(i))));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Hash(const Command::Hash& hash, v1::EngineLinkReport& report) {
    ASSIGN_OR_RETURN(Shelf shelf, Shelf::Of(hash.tensors()));
    ASSIGN_OR_RETURN(const Mapping memory, Mapping::Anonymous(shelf.size()));
    shelf.PlaceAt(memory.bytes().data(), gpu::kHost);
    RETURN_IF_ERROR(Fill(shelf, hash.version()));
    std::vector<std::span<const std::byte>> tensors(hash.tensors_size());
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = shelf.bytes(i);
    ASSIGN_OR_RETURN(const auto sums, Checksums(hash, tensors));
    report.mutable_checksums()->Assign(sums.begin(), sums.end());
    return absl::OkStatus();
  }

  gpu::Gpu* gpu_ = nullptr;
  std::unique_ptr<Subscriber> subscriber_;
  std::unique_ptr<Sender> sender_;
  Layout whole_model_;
  Tensors staged_;
  Shelf shelf_;
  std::unique_ptr<gpu::Memory> staging_;
};

}  // namespace

void RunEngineLinkProcess() {
  AttachToParent(kEngineLinkSocket, "unstick-engine",
                 "only a coordinator can start an engine's link");
  EngineLinkProcess link;
  const absl::Status failure = link.Serve();
  v1::EngineLinkReport report;
  report.set_answered(true);
  report.set_code(failure.raw_code());
  report.set_error(Printable(MessageOf(failure)));
  SendPacket(kEngineLinkSocket, report.SerializeAsString()).IgnoreError();
  ExitChild(1);
}

}  // namespace unstick
