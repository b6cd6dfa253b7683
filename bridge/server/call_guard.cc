#include "bridge/server/call_guard.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_replace.h>
#include <spdlog/spdlog.h>

#include "bridge/access/open_files.h"

namespace unstick {
namespace {

using Metadata = std::multimap<grpc::string_ref, grpc::string_ref>;

std::string_view ValueOf(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) return "";
  return {found->second.data(), found->second.size()};
}

// From such as "ipv6:%5B::1%5D:5000".
Address CallerOf(const std::string& peer) {
  return ParseAddress(absl::StrReplaceAll(peer.substr(peer.find(':') + 1),
                                          {{"%5B", "["}, {"%5D", "]"}}))
      .value_or(Address());
}

}  // namespace

std::optional<CallGuard::Pass> CallGuard::PassOf(
    const grpc::ServerContext& context, Right right) {
  const std::string peer = context.peer();
  // Only its user can open a Unix socket.
  if (peer.starts_with("unix:")) return std::nullopt;
  return Pass{CallerOf(peer),
              std::string(ValueOf(context.client_metadata(), "authorization")),
              right};
}

absl::Status CallGuard::Check(const Pass& pass) const {
  return gate_.Check(pass.caller, pass.authorization, pass.right);
}

grpc::Status CallGuard::Call(const grpc::ServerContext* context, Right right,
                             const Handler& handler) const {
  const std::optional<Pass> pass = PassOf(*context, right);
  const absl::Status allowed = pass ? Check(*pass) : absl::OkStatus();
  return ToGrpc(allowed.ok() ? handler() : allowed);
}

grpc::Status CallGuard::LongCall(grpc::ServerContext* context, Right right,
                                 const Handler& handler) {
  // Before its check, so that no change of the tokens falls in between.
  if (std::optional<Pass> pass = PassOf(*context, right)) {
    const MutexLock lock(mutex_);
    staying_.emplace(context, *std::move(pass));
  }
  const absl::Cleanup forget = [&] {
    const MutexLock lock(mutex_);
    staying_.erase(context);
  };
  // Apart, so that those who only look cannot crowd out training.
  std::atomic<uint64_t>& count =
      right == Right::kSeeStats ? watchers_ : clients_;
  return Call(context, right, [&] {
    const uint64_t cost = right == Right::kJoin ? 0 : 1;
    const absl::Cleanup leave = [&] {
      --count;
      connected_ -= cost;
    };
    RETURN_IF_ERROR(CheckRoom(count++, cost * connected_.fetch_add(cost)));
    return handler();
  });
}

absl::Status CallGuard::CheckRoom(uint64_t count, uint64_t connections) const {
  if (const uint64_t most = gate_.options().max_clients; count >= most) {
    return Exhausted("the server has {} already, which is its --max-clients",
                     Counted(most, "client"));
  }
  const OpenFiles files = OpenFiles::Now();
  if (connections < files.MostSessions()) return absl::OkStatus();
  return Exhausted(
      "the server has {} already, which is all that its limit of {} open files "
      "allows: raise `ulimit -n`",
      Counted(files.MostSessions(), "client"), files.limit);
}

absl::Status CallGuard::Health() const {
  return CheckRoom(clients_, connected_);
}

void CallGuard::Recheck() {
  const MutexLock lock(mutex_);
  size_t ended = 0;
  for (const auto& [context, pass] : staying_) {
    if (Check(pass).ok()) continue;
    context->TryCancel();
    ++ended;
  }
  if (ended == 0) return;
  spdlog::info("ended {} that the tokens no longer allow",
               Counted(ended, "session"));
}

}  // namespace unstick
