#include "proto/grpc_channel.h"

#include <grpc/grpc.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <mutex>

#include "model/limits.h"

namespace unstick {

void KeepGrpcRunning() {
  static std::once_flag once;
  std::call_once(once, grpc_init);
}

std::shared_ptr<grpc::Channel> MakeChannel(const Address& address,
                                           const Passport& passport) {
  KeepGrpcRunning();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  // Weights must not go to whatever http_proxy names.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 500);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (address.is_unix()) {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  }
  return grpc::CreateCustomChannel(
      DialableAddress(address).value_or(address).ToGrpc(),  // See TlsHint.
      passport.authorities().empty()
          ? grpc::InsecureChannelCredentials()
          : grpc::SslCredentials({passport.authorities(), "", ""}),
      arguments);
}

void ShowToken(const Passport& passport, grpc::ClientContext& context) {
  const std::string token = passport.Token();
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
}

std::string TlsHint(const grpc::Status& status, const Address& address,
                    const Passport& passport) {
  const auto says = [&](const char* words) {
    return status.error_message().find(words) != std::string::npos;
  };
  if (const auto dialable = DialableAddress(address); !dialable.ok())
    return MessageOf(dialable.status());
  if (!says("failed to connect")) return "";
  if (address.is_unix() || passport.authorities().empty()) {
    if (!says("closed") && !says("reset") && !says("Broken pipe")) return "";
    return fmt::format(
        "it hung up at once: {}see in its log whether it has too many "
        "connections",
        address.is_unix()
            ? ""
            : "if it uses TLS, give --tls-ca (UNSTICK_TLS_CA), or else ");
  }
  if (!says("andshake") && !says("certificate")) return "";
  return fmt::format(
      "the TLS handshake failed: check that it uses TLS, and that its "
      "certificate is in date, names {} and is signed by an authority of "
      "--tls-ca (UNSTICK_TLS_CA)",
      address.host);
}

absl::Status FromGrpc(const grpc::Status& status, const std::string& peer) {
  if (status.error_message().starts_with(kRelayedMark) ||
      status.error_message().starts_with(kWaitedMark)) {
    return {static_cast<absl::StatusCode>(status.error_code()),
            status.error_message()};
  }
  switch (status.error_code()) {
    case grpc::StatusCode::UNAVAILABLE:
    case grpc::StatusCode::CANCELLED:
      return Unavailable("lost {}", peer);
    case grpc::StatusCode::DEADLINE_EXCEEDED:
      return TimedOut("{} did not answer in time", peer);
    default:
      return {static_cast<absl::StatusCode>(status.error_code()),
              status.error_message()};
  }
}

}  // namespace unstick
