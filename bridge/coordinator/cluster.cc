#include "bridge/coordinator/cluster.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <random>
#include <utility>

#include "base/release.h"
#include "base/text.h"
#include "model/names.h"
#include "model/routes.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

constexpr size_t kMostMembers = 4096;  // With the lost ones.

const std::string& NameOf(const v1::Hello& hello) {
  return hello.member().sidecar().name();
}

v1::Holder HolderOf(const std::string& id, const v1::Hello& hello) {
  v1::Holder holder;
  holder.set_id(id);
  holder.set_name(NameOf(hello));
  return holder;
}

v1::Deletion DeletionOf(const std::string& run, uint64_t incarnation) {
  v1::Deletion deletion;
  deletion.set_run(run);
  deletion.set_incarnation(incarnation);
  return deletion;
}

// A client on its host can share memory through a Unix socket.
std::string BestAddress(const v1::MemberStatus& member) {
  for (const std::string& address : member.addresses()) {
    if (address.starts_with("unix:")) return address;
  }
  return member.addresses().empty() ? "" : member.addresses(0);
}

}  // namespace

Cluster::Cluster(std::string ledger_id, double peer_timeout,
                 std::map<std::string, uint64_t> deletions)
    : ledger_id_(std::move(ledger_id)),
      peer_timeout_(peer_timeout),
      number_(uint64_t{std::random_device()() >> 1} << 32),
      deletions_(std::move(deletions)) {}

Cluster::Member* Cluster::Live(const std::string& id) {
  const auto member = members_.find(id);
  return member != members_.end() && member->second.orders != nullptr
             ? &member->second
             : nullptr;
}

absl::Status Cluster::CheckFits(const v1::Hello& hello) const {
  if (hello.release() != kRelease) {
    return Refused("the coordinator is Unstick {}, and this sidecar is {}",
                   kRelease, Quoted(hello.release()));
  }
  RETURN_IF_ERROR(CheckName("sidecar name", NameOf(hello)));
  if (hello.bucket_size() < kSmallestBucket) return Invalid("no bucket size");
  const std::string& link = hello.member().link();
  for (const auto& [id, other] : members_) {
    if (other.orders == nullptr || id == hello.member().sidecar().id())
      continue;
    const std::string& theirs = other.hello.member().link();
    const std::string name = Quoted(NameOf(other.hello));
    const bool on_gpu = !hello.member().sidecar().gpu().empty();
    if (on_gpu == other.hello.member().sidecar().gpu().empty()) {
      return Refused(
          "this sidecar is on {}, but {} is not: all sidecars must be on GPUs "
          "or all on CPUs, and a host with no GPU can run `unstick "
          "coordinator`",
          on_gpu ? "a GPU" : "the CPU", name);
    }
    if (theirs.empty() || link.empty()) {
      if (!hello.host().empty() && hello.host() == other.hello.host()) continue;
      return link.empty()
                 ? Refused(
                       "this sidecar needs a link to {}, and can have none: {}",
                       name, hello.link_problem())
                 : Refused("sidecar {} can have no link: {}", name,
                           other.hello.link_problem());
    }
    if (theirs == link) continue;
    return Refused(
        "this sidecar would link by {}, but {} links by {}: NCCL's ranks must "
        "match to the last digit, so give every sidecar the same library with "
        "--nccl",
        link, name, theirs);
  }
  return absl::OkStatus();
}

// A sidecar that restarts takes the place of the lost one of its name.
std::string Cluster::TakeName(const std::string& wanted) {
  for (int n = 1;; ++n) {
    std::string name = n == 1 ? wanted : fmt::format("{}#{}", wanted, n);
    const auto holder = std::find_if(
        members_.begin(), members_.end(),
        [&](const auto& entry) { return NameOf(entry.second.hello) == name; });
    if (holder == members_.end()) return name;
    if (holder->second.orders != nullptr) continue;
    members_.erase(holder);
    return name;
  }
}

absl::Status Cluster::Admit(const v1::Hello& hello, bool in_process,
                            const std::shared_ptr<Orders>& orders) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckFits(hello));
  const std::string& id = hello.member().sidecar().id();
  if (Live(id) != nullptr) Drop(id, "it connected again");
  members_.erase(id);
  if (members_.size() >= kMostMembers &&
      std::erase_if(members_, [](auto& m) { return !m.second.orders; }) == 0) {
    return Exhausted("there are {} sidecars already", kMostMembers);
  }
  const std::string name = TakeName(NameOf(hello));
  Member& member = members_[id] = {hello, in_process, orders, {}, ++changes_};
  member.hello.mutable_member()->mutable_sidecar()->set_name(name);
  Hear(member);
  MemberNews joined = {id};
  *joined.request.mutable_hello() = member.hello;
  if (!in_process) spdlog::info("sidecar {} has joined", Quoted(name));

  v1::ConnectMemberResponse order;
  v1::Welcome& welcome = *order.mutable_welcome();
  welcome.set_term(number_ >> 32);
  welcome.set_ledger_id(ledger_id_);
  welcome.set_name(name);
  welcome.set_peer_timeout_seconds(peer_timeout_);
  for (const auto& [run, incarnation] : deletions_)
    *welcome.add_deletions() = DeletionOf(run, incarnation);
  orders->Push(std::move(order));
  news_.Push(std::move(joined));
  return absl::OkStatus();
}

void Cluster::Hear(Member& member) {
  member.heard = Now();
  *member.hello.mutable_member()->mutable_last_seen() = TimestampNow();
}

void Cluster::Take(const std::string& id, const Orders& orders,
                   v1::ConnectMemberRequest request) {
  const MutexLock lock(mutex_);
  Member* member = Live(id);
  if (member == nullptr || member->orders.get() != &orders) return;
  if (request.has_heartbeat()) {
    request.mutable_heartbeat()->mutable_sidecar()->set_name(
        NameOf(member->hello));
    *member->hello.mutable_member() = request.heartbeat();
    v1::ConnectMemberResponse pulse;
    pulse.set_pulse(links_.awaited);
    member->orders->Push(std::move(pulse));
  } else {
    ++messages_;
  }
  Hear(*member);
  if (request.heartbeat().stopped()) return Drop(id, "it was stopped");
  if (request.has_surveyed()) {
    const auto asked = surveys_.find(request.surveyed().id());
    if (asked == surveys_.end()) return;
    if (const auto answers = asked->second.lock())
      answers->Push({id, std::move(*request.mutable_surveyed())});
  } else if (!request.has_heartbeat() || !request.progress().empty()) {
    news_.Push({id, std::move(request)});
  }
}

std::shared_ptr<Cluster::Answers> Cluster::Expect(uint64_t survey) {
  const MutexLock lock(mutex_);
  std::erase_if(surveys_, [](const auto& one) { return one.second.expired(); });
  auto answers = std::make_shared<Answers>();
  surveys_[survey] = answers;
  return answers;
}

uint64_t Cluster::IncarnationOf(const std::string& run) {
  const MutexLock lock(mutex_);
  const auto found = deletions_.find(run);
  return found == deletions_.end() ? 0 : found->second;
}

void Cluster::NoteDeletion(const std::string& run, uint64_t next_incarnation,
                           const std::vector<std::string>& forgotten) {
  const MutexLock lock(mutex_);
  for (const std::string& name : forgotten) deletions_.erase(name);
  deletions_[run] = next_incarnation;
  v1::ConnectMemberResponse order;
  *order.mutable_deletion() = DeletionOf(run, next_incarnation);
  for (const auto& [id, member] : members_) {
    if (member.orders == nullptr) continue;
    ++messages_;
    member.orders->Push(order);
  }
}

void Cluster::Leave(const std::string& id, const Orders& orders) {
  const MutexLock lock(mutex_);
  const Member* member = Live(id);
  if (member != nullptr && member->orders.get() == &orders) {
    Drop(id, "it disconnected");
  }
}

void Cluster::Drop(const std::string& id, const std::string& why) {
  Member& member = members_.at(id);
  const absl::Status reason =
      Unavailable("sidecar {} is lost: {}", Quoted(NameOf(member.hello)), why);
  if (!member.in_process) spdlog::warn("{}", MessageOf(reason));
  member.hello.mutable_member()->set_lost(why);
  ++changes_;
  std::exchange(member.orders, nullptr)->Close(reason);
  for (const auto& [owner, hang_up] : tethers_) {
    if (owner == id) hang_up();
  }
  news_.Push({id, {}, reason});
}

absl::StatusOr<Cluster::Tether> Cluster::Tie(const std::string& id,
                                             HangUp hang_up) {
  const MutexLock lock(mutex_);
  const Member* member = Live(id);
  if (member == nullptr) return Unavailable("this sidecar is not a member");
  auto holder = std::make_shared<v1::Holder>(HolderOf(id, member->hello));
  const auto entry = tethers_.emplace(tethers_.end(), id, std::move(hang_up));
  return Tether(holder.get(), [this, entry, holder](const v1::Holder*) {
    const MutexLock erasing(mutex_);
    tethers_.erase(entry);
  });
}

bool Cluster::IsMember(const std::string& id) {
  const MutexLock lock(mutex_);
  return Live(id) != nullptr;
}

std::map<std::string, Cluster::KeepingMember> Cluster::KeepingMembers() {
  const MutexLock lock(mutex_);
  std::map<std::string, KeepingMember> found;
  for (const auto& [id, member] : members_) {
    if (member.orders != nullptr && member.hello.keeps_weights()) {
      found[id] = {HolderOf(id, member.hello), member.admission};
    }
  }
  return found;
}

void Cluster::Post(const std::string& id, v1::ConnectMemberResponse order) {
  const MutexLock lock(mutex_);
  ++messages_;
  if (Member* member = Live(id)) member->orders->Push(std::move(order));
}

void Cluster::Tick() {
  const MutexLock lock(mutex_);
  const Clock::duration gap =
      Clock::now() - std::exchange(last_tick_, Clock::now());
  if (Seconds(gap).count() > std::max(peer_timeout_ / 4, 0.2)) paused_ += gap;
  for (const auto& [id, member] : members_) {
    if (member.orders != nullptr && !member.in_process &&
        Seconds(Now() - member.heard).count() >= peer_timeout_) {
      Drop(id, fmt::format("no heartbeat for {} s", peer_timeout_));
    }
  }
}

void Cluster::Show(LinkState links) {
  const MutexLock lock(mutex_);
  links_ = std::move(links);
}

void Cluster::Describe(v1::GetStatusResponse& status) {
  const MutexLock lock(mutex_);
  std::map<std::string, const Member*> by_name;
  for (const auto& [id, member] : members_) {
    by_name[NameOf(member.hello)] = &member;
  }
  for (const auto& [name, member] : by_name) {
    *status.add_members() = member->hello.member();
  }
  status.set_generation(links_.generation);
  status.set_last_link_failure(links_.last_failure);
  status.set_messages(messages_);
  status.set_health_problem(own_problem_);
}

void Cluster::NoteOwnProblem(std::string problem) {
  const MutexLock lock(mutex_);
  own_problem_ = std::move(problem);
}

v1::FindSidecarResponse Cluster::Find(const v1::FindSidecarRequest& request) {
  const MutexLock lock(mutex_);
  // A GPU's own sidecar is best even when lost, since it may be restarting.
  std::tuple<bool, bool, std::string> best;
  v1::FindSidecarResponse response;
  for (const auto& [id, member] : members_) {
    const v1::MemberStatus& status = member.hello.member();
    const bool on_gpu =
        !request.gpu().empty() && status.sidecar().gpu() == request.gpu();
    const bool live = member.orders != nullptr;
    if (!on_gpu && (!live || status.host() != request.host())) continue;
    const std::tuple rank(!on_gpu, !live, NameOf(member.hello));
    if (!response.address().empty() && rank >= best) continue;
    best = rank;
    response.set_address(BestAddress(status));
    response.set_gpu(status.sidecar().gpu());
  }
  return response;
}

}  // namespace unstick
