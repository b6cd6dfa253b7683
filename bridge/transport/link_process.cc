#include "bridge/transport/link_process.h"

#include <functional>
#include <map>
#include <utility>

#include "base/child.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "bridge/fault_point.h"
#include "bridge/transport/communicator.h"
#include "gpu/gpu.h"

namespace unstick {
namespace {

// From any thread. A failure is the link's last word.
void Answer(const absl::StatusOr<v1::LinkReport>& answer) {
  v1::LinkReport report = answer.value_or(v1::LinkReport());
  if (!answer.ok()) report.set_broken(Printable(MessageOf(answer.status())));
  if (!SendPacket(kLinkSocket, report.SerializeAsString()).ok() || !answer.ok())
    ExitChild(1);
}

void AnswerDone(uint64_t id, const absl::Status& status) {
  if (!status.ok()) Answer(status);
  v1::LinkReport report;
  report.set_done(id);
  Answer(report);
}

class LinkProcess {
 public:
  absl::Status Serve() {
    while (true) {
      ASSIGN_OR_RETURN(const Packet packet,
                       ReceivePacket(kLinkSocket, kLongestLinkPacket));
      v1::LinkCommand command;
      if (packet.text.empty() || !command.ParseFromString(packet.text) ||
          command.has_start() != (communicator_ == nullptr)) {
        return Internal("a link was given a command out of order");
      }
      RETURN_IF_ERROR(Obey(command, packet.attached));
    }
  }

 private:
  absl::Status Obey(const v1::LinkCommand& command,
                    const Descriptor& attached) {
    if (command.has_start()) {
      Answer(Start(command.start()));
    } else if (command.has_connect()) {
      Answer(Connect(command.connect()));
    } else if (command.has_map()) {
      const v1::LinkCommand::Map& map = command.map();
      ASSIGN_OR_RETURN(
          buffers_[map.buffer()],
          communicator_->Map(attached.get(), map.size(), map.on_gpu()));
    } else if (command.has_carry()) {
      Carry(command.carry());
    } else {
      buffers_.erase(command.unmap());
      AnswerDone(0, absl::OkStatus());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::LinkReport> Start(const v1::LinkCommand::Start& start) {
    ASSIGN_OR_RETURN(communicator_, start.gpu() == gpu::kHost
                                        ? MakeGlooCommunicator(start)
                                        : MakeNcclCommunicator(start));
    ASSIGN_OR_RETURN(const auto endpoints, communicator_->Endpoints());
    v1::LinkReport report;
    report.mutable_started()->mutable_endpoints()->Assign(endpoints.begin(),
                                                          endpoints.end());
    return report;
  }

  absl::StatusOr<v1::LinkReport> Connect(const v1::ConnectLink& connect) {
    RETURN_IF_ERROR(communicator_->Connect(std::vector<std::string>(
        connect.endpoints().begin(), connect.endpoints().end())));
    v1::LinkReport report;
    report.set_ready(true);
    report.set_network(communicator_->Network());
    return report;
  }

  void Carry(const v1::LinkCommand::Carry& carry) {
    for (const v1::LinkCommand::Transfer& one : carry.transfers()) {
      group_.push_back(
          {one.send(),
           one.peer(),
           {buffers_.at(one.buffer()).get() + one.offset(), one.size()}});
    }
    if (carry.id() == 0) return;
    FaultPoint("link.transfer");
    communicator_->Carry(std::exchange(group_, {}),
                         std::bind_front(AnswerDone, carry.id()));
  }

  std::unique_ptr<Communicator> communicator_;
  std::map<uint64_t, LinkBuffer> buffers_;
  std::vector<Communicator::Transfer> group_;
};

}  // namespace

void RunLinkProcess() {
  AttachToParent(kLinkSocket, "unstick-link",
                 "only a sidecar can start a link");
  LinkProcess link;
  Answer(link.Serve());
  ExitChild(1);
}

}  // namespace unstick
