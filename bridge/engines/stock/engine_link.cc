#include "bridge/engines/stock/engine_link.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/child.h"
#include "base/unix_socket.h"
#include "proto/engine_link.h"

namespace unstick {

absl::StatusOr<std::unique_ptr<EngineLink>> EngineLink::Spawn() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
    return SystemError("cannot make", "a link's socket");
  }
  std::unique_ptr<EngineLink> link(new EngineLink());
  link->socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  ASSIGN_OR_RETURN(
      link->process_,
      Process::Start({kEngineLinkCommand}, theirs.get(), kEngineLinkSocket));
  return link;
}

absl::StatusOr<v1::EngineLinkReport> EngineLink::Ask(
    const v1::EngineLinkCommand& command, double timeout,
    const Cancelled& cancelled) {
  const std::string text = command.SerializeAsString();
  if (text.size() > kLongestEngineLinkPacket) {
    return Internal("a command is too long for the link");
  }
  if (!SendPacket(socket_.get(), text).ok()) return Gone();
  const Clock::time_point deadline = After(timeout);
  pollfd answer = {socket_.get(), POLLIN, 0};
  while (poll(&answer, 1, /*timeout=*/50) <= 0) {
    if (cancelled()) return absl::CancelledError("the link was called off");
    if (Clock::now() >= deadline)
      return TimedOut("waited {} s for the link", timeout);
  }
  const auto packet = ReceivePacket(socket_.get(), kLongestEngineLinkPacket);
  v1::EngineLinkReport report;
  if (!packet.ok() || !report.ParseFromString(packet->text) ||
      !report.answered()) {
    return Gone();
  }
  if (report.code() == 0) return report;
  // Its sidecar may be unavailable, but that says nothing of the engine.
  const auto code = static_cast<absl::StatusCode>(report.code());
  return absl::Status(code == absl::StatusCode::kUnavailable
                          ? absl::StatusCode::kInternal
                          : code,
                      report.error());
}

// It ends at once by itself, unless it has an abort to try under MPS.
void EngineLink::EndProcess() {
  shutdown(socket_.get(), SHUT_RDWR);
  if (process_ != nullptr) process_->KillAfter(kLastWorkSeconds);
}

absl::Status EngineLink::Gone() {
  EndProcess();
  return Internal("the link {}", process_->Outcome().value_or("has gone"));
}

}  // namespace unstick
