#include "bridge/server/door.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_replace.h>
#include <grpcpp/security/auth_metadata_processor.h>
#include <spdlog/spdlog.h>

namespace unstick {
namespace {

using Metadata = grpc::AuthMetadataProcessor::InputMetadata;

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

// Turns strangers away before a message is read, also from health and
// reflection. gRPC offers this only under TLS.
class Porter final : public grpc::AuthMetadataProcessor {
 public:
  explicit Porter(Gate& gate) : gate_(gate) {}

  bool IsBlocking() const override { return false; }

  grpc::Status Process(const InputMetadata& metadata,
                       grpc::AuthContext* /*context*/,
                       OutputMetadata* /*consumed*/,
                       OutputMetadata* /*response*/) override {
    return ToGrpc(
        gate_.Check({}, ValueOf(metadata, "authorization"), Right::kSeeStats));
  }

 private:
  Gate& gate_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> Door::CredentialsFor(
    const Address& address) const {
  const Certificate* certificate = gate_.certificate();
  if (address.is_unix() || certificate == nullptr) {
    return grpc::InsecureServerCredentials();
  }
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({certificate->key, certificate->chain});
  auto credentials = grpc::SslServerCredentials(options);
  credentials->SetAuthMetadataProcessor(std::make_shared<Porter>(gate_));
  return credentials;
}

std::optional<Door::Pass> Door::PassOf(const grpc::ServerContext& context,
                                       Right right) {
  const std::string peer = context.peer();
  // Only its user can open a Unix socket.
  if (peer.starts_with("unix:")) return std::nullopt;
  return Pass{CallerOf(peer),
              std::string(ValueOf(context.client_metadata(), "authorization")),
              right};
}

absl::Status Door::Check(const Pass& pass) const {
  return gate_.Check(pass.caller, pass.authorization, pass.right);
}

grpc::Status Door::Call(const grpc::ServerContext* context, Right right,
                        const Handler& handler) const {
  const std::optional<Pass> pass = PassOf(*context, right);
  const absl::Status allowed = pass ? Check(*pass) : absl::OkStatus();
  return ToGrpc(allowed.ok() ? handler() : allowed);
}

grpc::Status Door::Stay(grpc::ServerContext* context, Right right,
                        const Handler& handler) {
  // Before its check, so that no change of the tokens falls in between.
  if (std::optional<Pass> pass = PassOf(*context, right)) {
    const std::lock_guard lock(mutex_);
    staying_.emplace(context, *std::move(pass));
  }
  const absl::Cleanup forget = [&] {
    const std::lock_guard lock(mutex_);
    staying_.erase(context);
  };
  // Apart, so that those who only look cannot crowd out training.
  std::atomic<uint64_t>& count =
      right == Right::kSeeStats ? watchers_ : clients_;
  return Call(context, right, [&] {
    const uint64_t most = gate_.options().max_clients;
    const absl::Cleanup leave = [&] { --count; };
    if (++count <= most) return handler();
    return Exhausted("the server has {} already, which is its --max-clients",
                     Counted(most, "client"));
  });
}

void Door::Recheck() {
  const std::lock_guard lock(mutex_);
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
