#include "bridge/transport/link.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "base/unix_socket.h"
#include "bridge/transport/link_process.h"
#include "bridge/transport/rules.h"

namespace unstick {

Link::Link(const v1::LinkCommand::Start& start, Staging& staging,
           uint64_t bucket_size, Hooks hooks)
    : generation_(start.place().generation()),
      location_(start.gpu() == gpu::kHost ? Location::kHost : Location::kGpu),
      bucket_size_(bucket_size),
      hooks_(std::move(hooks)),
      outgoing_(staging) {}

absl::StatusOr<std::unique_ptr<Link>> Link::Start(
    const v1::LinkCommand::Start& start, Staging& staging, uint64_t bucket_size,
    Hooks hooks) {
  std::unique_ptr<Link> link(
      new Link(start, staging, bucket_size, std::move(hooks)));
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
  RETURN_IF_ERROR(link->Tell(command));
  link->writer_ = std::jthread(
      [self = link.get()](const std::stop_token& stop) { self->Write(stop); });
  link->reader_ = std::jthread(&Link::Read, link.get());
  return link;
}

Link::~Link() {
  writer_.request_stop();
  tasks_.Close(absl::CancelledError());
  if (process_ != nullptr) process_->Kill();
  shutdown(socket_.get(), SHUT_RDWR);  // Wakes the threads even if it lives on.
}

void Link::Connect(const v1::ConnectLink& connect) {
  v1::LinkCommand command;
  *command.mutable_connect() = connect;
  tasks_.Push([this, command] { return Tell(command); });
}

void Link::Send(v1::Transfer transfer) {
  tasks_.Push([this, transfer = std::move(transfer)] {
    const uint64_t size = transfer.send().size();
    if (size > bucket_size_) return Internal("a bucket is too large");
    ASSIGN_OR_RETURN(
        sending_from_,
        outgoing_.Get(kTransfersInFlight * bucket_size_, location_));
    const Slot slot = {sending_from_,
                       sends_++ % kTransfersInFlight * bucket_size_, size};
    // Even if packing fails the bytes must go, since the receiver waits.
    return Carry(transfer, slot, hooks_.pack(transfer.send(), slot));
  });
}

void Link::Receive(const v1::Transfer& transfer, const Slot& slot) {
  tasks_.Push([this, transfer, slot] { return Carry(transfer, slot, {}); });
}

absl::Status Link::Tell(const v1::LinkCommand& command, int attached) {
  return SendPacket(socket_.get(), command.SerializeAsString(), attached);
}

absl::Status Link::Carry(const v1::Transfer& transfer, const Slot& slot,
                         v1::Fetched packed) {
  v1::LinkCommand command;
  v1::LinkCommand::Carry& carry = *command.mutable_carry();
  carry.set_id(transfer.id());
  carry.set_send(transfer.has_send());
  carry.set_peer(transfer.peer());
  carry.set_buffer(slot.buffer->id());
  carry.set_buffer_size(slot.buffer->size());
  carry.set_offset(slot.offset);
  carry.set_size(slot.size);
  bool is_new = false;
  {
    const std::lock_guard lock(mutex_);
    carried_[transfer.id()] = {slot.buffer, std::move(packed)};
    is_new = mapped_.emplace(slot.buffer->id(), slot.buffer).second;
  }
  return Tell(command, is_new ? slot.buffer->fd() : -1);
}

absl::Status Link::UnmapFreed() {
  std::vector<v1::LinkCommand> commands;
  {
    const std::lock_guard lock(mutex_);
    unmapping_ += static_cast<int>(std::erase_if(mapped_, [&](const auto& one) {
      if (!one.second.expired()) return false;
      commands.emplace_back().set_unmap(one.first);
      return true;
    }));
  }
  for (const v1::LinkCommand& command : commands)
    RETURN_IF_ERROR(Tell(command));
  return absl::OkStatus();
}

bool Link::IsTidy() {
  const std::lock_guard lock(mutex_);
  return unmapping_ == 0 &&
         std::none_of(mapped_.begin(), mapped_.end(),
                      [](const auto& one) { return one.second.expired(); });
}

void Link::Write(const std::stop_token& stop) {
  constexpr double kIdleSeconds = 0.05;
  while (true) {
    const auto next = tasks_.Pop(After(kIdleSeconds));
    if (!next.ok() || stop.stop_requested()) return;
    const std::optional<Task>& task = *next;
    if (!task) sending_from_ = nullptr;
    absl::Status status = UnmapFreed();
    if (task) status.Update((*task)());
    // If the process has gone, the reader knows better why.
    pollfd hung_up = {socket_.get(), POLLRDHUP, 0};
    if (!status.ok() && poll(&hung_up, 1, 0) <= 0) {
      return Break(MessageOf(status));
    }
  }
}

void Link::Read() {
  while (true) {
    const auto packet = ReceivePacket(socket_.get(), kLongestLinkPacket);
    v1::LinkReport report;
    if (!packet.ok() || packet->text.empty() ||
        !report.ParseFromString(packet->text)) {
      process_->Kill();
      return Break("its process " + process_->Outcome().value_or("has gone"));
    }
    if (report.has_broken()) return Break(report.broken());
    if (report.has_done()) {
      const std::lock_guard lock(mutex_);
      if (report.done() == 0) {
        --unmapping_;
        continue;
      }
      *report.mutable_packed() = std::move(carried_[report.done()].packed);
      carried_.erase(report.done());
    }
    report.set_generation(generation_);
    hooks_.report(std::move(report));
  }
}

void Link::Break(const std::string& reason) {
  v1::LinkReport report;
  report.set_generation(generation_);
  report.set_broken(Printable(reason));
  hooks_.report(std::move(report));
}

}  // namespace unstick
