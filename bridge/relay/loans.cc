#include "bridge/relay/loans.h"

#include <fcntl.h>
#include <poll.h>

#include <filesystem>
#include <fstream>
#include <vector>

#include "base/address.h"
#include "bridge/sidecar/buffer_server.h"
#include "proto/convert.h"

namespace unstick {

constexpr double kIdleLoanSeconds = 300;

// Abstract sockets belong to a network namespace of one running kernel.
absl::StatusOr<std::string> HostIdentity() {
  std::string boot;
  std::error_code error;
  const std::filesystem::path network =
      std::filesystem::read_symlink("/proc/self/ns/net", error);
  if (error || !(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) {
    return Refused(
        "/proc does not tell which host this is: use --within-host link");
  }
  return fmt::format("{} {} {}", Printable(HostName()), boot, network.native());
}

absl::StatusOr<Loans::Loan> Loans::Find(const v1::LoanRequest& request) {
  if (request.subscription() == 0) {
    ASSIGN_OR_RETURN(const WeightStore::Pin pin,
                     store_.Access(request.run(), request.draft()));
    return Loan{pin->buffer, {pin->buffer->id(), 0}};
  }
  const std::shared_ptr<const Copy> copy = subscriptions_.Find(
      request.subscription(), request.draft(), request.round());
  if (copy == nullptr ? request.round() != 0
                      : copy->state == Copy::State::kArriving) {
    return Unavailable("it is yet to arrive");
  }
  if (copy == nullptr || copy->state == Copy::State::kGone)
    return NotFound("it has no copy to lend");
  return Loan{copy->buffer, {copy->buffer->id(), copy->round}};
}

Packet Loans::Lend(std::string_view text, int client) {
  v1::Loan answer;
  Packet packet;
  const auto lend = [&]() -> absl::Status {
    v1::LoanRequest request;
    if (!request.ParseFromString(std::string(text)) || request.key() != key_) {
      return Refused("only a member of this cluster may borrow");
    }
    ASSIGN_OR_RETURN(const Loan loan, Find(request));
    ASSIGN_OR_RETURN(packet.attached,
                     DescriptorOf(*loan.buffer, ClientAccess::kReadOnly));
    answer.mutable_buffer()->set_id(loan.buffer->id());
    answer.mutable_buffer()->set_size(loan.buffer->size());
    answer.mutable_buffer()->set_on_gpu(loan.buffer->location() ==
                                        Location::kGpu);
    answer.set_round(loan.mark.second);
    if (!answer.buffer().on_gpu()) return absl::OkStatus();
    const MutexLock lock(mutex_);
    borrowers_.emplace_back(fcntl(client, F_DUPFD_CLOEXEC, 0));
    return absl::OkStatus();
  };
  if (const absl::Status lent = lend(); !lent.ok())
    *answer.mutable_failure() = ToProto(lent);
  packet.text = answer.SerializeAsString();
  return packet;
}

bool Loans::HasLentGpuMemory() {
  const MutexLock lock(mutex_);
  std::erase_if(borrowers_, [](const Descriptor& socket) {
    pollfd hung_up = {socket.get(), POLLRDHUP, 0};
    return !socket.valid() || poll(&hung_up, 1, 0) > 0;
  });
  return !borrowers_.empty();
}

absl::StatusOr<Loans::Loan> Loans::Borrow(const v1::Duties::Peer& lender,
                                          v1::LoanRequest request,
                                          const Loan* earlier) {
  request.set_key(lender.loan_key());
  ASSIGN_OR_RETURN(Loan loan, lender.socket().empty()
                                  ? Find(request)
                                  : Ask(lender, request, earlier == nullptr));
  if (earlier == nullptr || earlier->mark == loan.mark) return loan;
  return NotFound("its buffer was replaced while it was being read");
}

absl::StatusOr<Loans::Loan> Loans::Ask(const v1::Duties::Peer& lender,
                                       const v1::LoanRequest& request,
                                       bool map) {
  Descriptor socket;
  const auto exchange = [&]() -> absl::StatusOr<Packet> {
    ASSIGN_OR_RETURN(socket, ConnectForPackets("@" + lender.socket()));
    RETURN_IF_ERROR(SendPacket(
        socket.get(), std::string(kLoanPrefix) + request.SerializeAsString()));
    return ReceivePacket(socket.get(), kLongestLoanPacket);
  };
  const absl::StatusOr<Packet> packet = exchange();
  v1::Loan answer;
  // If it is dead or stopped, the coordinator finds that out.
  if (!packet.ok()) return Unavailable("{}", MessageOf(packet.status()));
  if (packet->text.empty() || !answer.ParseFromString(packet->text))
    return Unavailable("it gave no answer");
  if (answer.has_failure()) return FromProto(answer.failure());
  Loan loan = {nullptr, {answer.buffer().id(), answer.round()}};
  if (map) {
    ASSIGN_OR_RETURN(loan.buffer,
                     Map(lender.socket(), request.run(), answer.buffer(),
                         packet->attached.get(), std::move(socket)));
  }
  return loan;
}

absl::StatusOr<std::shared_ptr<const SharedBuffer>> Loans::Map(
    const std::string& lender, const std::string& run,
    const v1::SharedBuffer& buffer, int fd, Descriptor socket) {
  const std::pair key(lender, buffer.id());
  {
    const MutexLock lock(mutex_);
    if (const auto known = mapped_.find(key); known != mapped_.end()) {
      known->second.used = Clock::now();
      return known->second.buffer;
    }
  }
  auto imported = device_.Import(
      fd, buffer.size(), buffer.on_gpu() ? Location::kGpu : Location::kHost);
  if (!imported.ok())
    return absl::UnimplementedError(imported.status().message());
  const auto both =
      std::make_shared<std::pair<Descriptor, std::unique_ptr<SharedBuffer>>>(
          buffer.on_gpu() ? std::move(socket) : Descriptor(),
          *std::move(imported));
  std::shared_ptr<const SharedBuffer> shared(both, both->second.get());
  const MutexLock lock(mutex_);
  mapped_[key] = {shared, Clock::now(), run};
  return shared;
}

void Loans::ForgetRun(const std::string& run) {
  const MutexLock lock(mutex_);
  for (auto& [key, mapped] : mapped_) {
    if (mapped.run == run) mapped.used = After(-kIdleLoanSeconds);
  }
}

void Loans::FreeIdle() {
  constexpr double kBriefSeconds = 0.3;
  constexpr size_t kMostMapped = 64;
  HasLentGpuMemory();        // It closes the sockets of those that are done.
  std::vector<Mapped> idle;  // Unmapped after the lock.
  const MutexLock lock(mutex_);
  const bool too_many = mapped_.size() > kMostMapped;
  std::erase_if(mapped_, [&](const auto& entry) {
    // A GPU's memory must be free soon after its own sidecar has handed it
    // back.
    const bool is_brief =
        too_many || entry.second.buffer->location() == Location::kGpu;
    if (SecondsSince(entry.second.used) <
        (is_brief ? kBriefSeconds : kIdleLoanSeconds))
      return false;
    idle.push_back(entry.second);
    return true;
  });
}

}  // namespace unstick
