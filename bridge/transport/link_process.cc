#include "bridge/transport/link_process.h"

#include <unistd.h>

#include <map>

#include "base/child.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "bridge/fault_point.h"
#include "bridge/transport/communicator.h"
#include "gpu/gpu.h"

namespace unstick {
namespace {

class LinkProcess {
 public:
  absl::Status Serve() {
    while (true) {
      ASSIGN_OR_RETURN(const Packet packet,
                       ReceivePacket(kLinkSocket, kLongestLinkPacket));
      v1::LinkCommand command;
      v1::LinkReport report;
      if (!command.ParseFromString(packet.text) ||
          command.has_start() != (communicator_ == nullptr)) {
        return Internal("a link was given a command out of order");
      }
      RETURN_IF_ERROR(Obey(command, packet.attached, report));
      RETURN_IF_ERROR(SendPacket(kLinkSocket, report.SerializeAsString()));
    }
  }

 private:
  absl::Status Obey(const v1::LinkCommand& command, const Descriptor& attached,
                    v1::LinkReport& report) {
    if (command.has_start()) {
      ASSIGN_OR_RETURN(communicator_,
                       command.start().gpu() == gpu::kHost
                           ? MakeGlooCommunicator(command.start())
                           : MakeNcclCommunicator(command.start()));
      ASSIGN_OR_RETURN(const auto cards, communicator_->Cards());
      report.mutable_started()->mutable_cards()->Assign(cards.begin(),
                                                        cards.end());
      return absl::OkStatus();
    }
    if (command.has_connect()) {
      report.set_ready(true);
      const auto& cards = command.connect().cards();
      return communicator_->Connect(
          std::vector<std::string>(cards.begin(), cards.end()));
    }
    report.set_done(command.carry().id());
    if (command.has_carry()) return Carry(command.carry(), attached);
    buffers_.erase(command.unmap());
    return absl::OkStatus();
  }

  absl::Status Carry(const v1::LinkCommand::Carry& carry,
                     const Descriptor& attached) {
    LinkBuffer& buffer = buffers_[carry.buffer()];
    if (buffer == nullptr) {
      ASSIGN_OR_RETURN(buffer,
                       communicator_->Map(attached.get(), carry.buffer_size()));
    }
    const std::span bytes(buffer.get() + carry.offset(), carry.size());
    FaultPoint("link.transfer");
    return carry.send() ? communicator_->Send(carry.peer(), bytes)
                        : communicator_->Receive(carry.peer(), bytes);
  }

  std::unique_ptr<Communicator> communicator_;
  std::map<uint64_t, LinkBuffer> buffers_;
};

}  // namespace

void RunLinkProcess() {
  AttachToParent(kLinkSocket, "unstick-link",
                 "only a sidecar can start a link");
  LinkProcess link;
  v1::LinkReport report;
  report.set_broken(Printable(MessageOf(link.Serve())));
  SendPacket(kLinkSocket, report.SerializeAsString()).IgnoreError();
  _exit(1);
}

}  // namespace unstick
