#include "bridge/transport/link.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/child.h"
#include "base/text.h"
#include "base/unix_socket.h"
#include "bridge/transport/link_process.h"

namespace unstick {

Link::Link(const v1::LinkCommand::Start& start, Staging& staging, Report report)
    : generation_(start.place().generation()),
      in_lockstep_(start.gpu() != gpu::kHost),
      under_mps_(start.mps()),
      report_(std::move(report)),
      slots_(staging),
      digests_(staging) {}

absl::StatusOr<std::unique_ptr<Link>> Link::Start(
    const v1::LinkCommand::Start& start, Staging& staging, Report report) {
  std::unique_ptr<Link> link(new Link(start, staging, std::move(report)));
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
    return SystemError("cannot make", "a link's socket");
  }
  link->socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  ASSIGN_OR_RETURN(link->process_,
                   Process::Start({kLinkCommand}, theirs.get(), kLinkSocket));
  v1::LinkCommand command;
  *command.mutable_start() = start;
  link->Tell(command);
  link->reader_ = std::jthread(&Link::Read, link.get());
  return link;
}

void Link::EndProcess() {
  if (process_ != nullptr && !under_mps_) process_->Kill();
  // This wakes our threads even if it lives on, and tells it to end.
  shutdown(socket_.get(), SHUT_RDWR);
  if (process_ != nullptr && under_mps_) process_->KillAfter(kLastWorkSeconds);
}

void Link::Close() {
  ended_ = true;
  EndProcess();
  done_.Close(absl::AbortedError("the link is closed"));
}

void Link::Break(const std::string& reason) {
  if (!ended_.exchange(true)) {
    v1::LinkReport report;
    report.set_generation(generation_);
    report.set_broken(Printable(reason));
    report_(std::move(report));
  }
  Close();
}

void Link::Tell(const v1::LinkCommand& command, int attached) {
  const absl::Status sent =
      SendPacket(socket_.get(), command.SerializeAsString(), attached);
  // If the process has gone, the reader knows better why.
  pollfd hung_up = {socket_.get(), POLLRDHUP, 0};
  if (!sent.ok() && poll(&hung_up, 1, 0) <= 0) Break(MessageOf(sent));
}

void Link::Connect(const v1::ConnectLink& connect) {
  v1::LinkCommand command;
  *command.mutable_connect() = connect;
  Tell(command);
}

void Link::Map(const std::shared_ptr<const SharedBuffer>& buffer) {
  {
    const MutexLock lock(mutex_);
    if (!mapped_.emplace(buffer->id(), buffer).second) return;
  }
  v1::LinkCommand command;
  command.mutable_map()->set_buffer(buffer->id());
  command.mutable_map()->set_size(buffer->size());
  command.mutable_map()->set_on_gpu(buffer->location() == Location::kGpu);
  Tell(command, buffer->fd());
}

void Link::Carry(uint64_t id, std::span<const Transfer> group) {
  constexpr size_t kTransfersPerPacket = 1024;
  for (size_t first = 0; first < group.size(); first += kTransfersPerPacket) {
    const size_t count = std::min(kTransfersPerPacket, group.size() - first);
    v1::LinkCommand command;
    for (const Transfer& one : group.subspan(first, count)) {
      Map(one.buffer);
      v1::LinkCommand::Transfer& out =
          *command.mutable_carry()->add_transfers();
      out.set_send(one.send);
      out.set_peer(one.peer);
      out.set_buffer(one.buffer->id());
      out.set_offset(one.offset);
      out.set_size(one.size);
    }
    if (first + count == group.size()) command.mutable_carry()->set_id(id);
    Tell(command);
  }
}

void Link::UnmapFreed() {
  std::vector<v1::LinkCommand> commands;
  {
    const MutexLock lock(mutex_);
    unmapping_ += static_cast<int>(std::erase_if(mapped_, [&](const auto& one) {
      if (!one.second.expired()) return false;
      commands.emplace_back().set_unmap(one.first);
      return true;
    }));
  }
  for (const v1::LinkCommand& command : commands) Tell(command);
}

bool Link::IsTidy() {
  const MutexLock lock(mutex_);
  return unmapping_ == 0 && std::ranges::none_of(mapped_, [](const auto& one) {
           return one.second.expired();
         });
}

void Link::Read() {
  constexpr int kIdleMilliseconds = 50;
  // Only the first answer, with the endpoints, is long.
  for (size_t longest = kLongestLinkPacket;; longest = 16 << 10) {
    pollfd waiting = {socket_.get(), POLLIN, 0};
    do {
      UnmapFreed();
    } while (poll(&waiting, 1, kIdleMilliseconds) <= 0);
    const auto packet = ReceivePacket(socket_.get(), longest);
    v1::LinkReport report;
    if (!packet.ok() || packet->text.empty() ||
        !report.ParseFromString(packet->text)) {
      EndProcess();
      return Break("its process " + process_->Outcome().value_or("has gone"));
    }
    if (report.has_broken()) return Break(report.broken());
    if (!report.has_done()) {
      report.set_generation(generation_);
      report_(std::move(report));
    } else if (report.done() != 0) {
      done_.Push(report.done());
    } else {
      const MutexLock lock(mutex_);
      --unmapping_;
    }
  }
}

}  // namespace unstick
