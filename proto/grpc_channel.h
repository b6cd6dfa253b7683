// How clients and member sidecars alike set up gRPC.
#ifndef UNSTICK_PROTO_GRPC_CHANNEL_H_
#define UNSTICK_PROTO_GRPC_CHANNEL_H_

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>

#include <chrono>
#include <memory>

#include "base/credentials.h"
#include "proto/relayed.h"

namespace unstick {

// Until the process ends. Otherwise gRPC shuts down with its last channel or
// server, and once a write has blocked, that waits up to ten seconds.
void KeepGrpcRunning();

std::shared_ptr<grpc::Channel> MakeChannel(const Address& address,
                                           const Passport& passport = {});

// Before each call.
void ShowToken(const Passport& passport, grpc::ClientContext& context);

// What to check, if a call could not connect and TLS or a Unix socket's path
// may be why. Else empty.
std::string TlsHint(const grpc::Status& status, const Address& address,
                    const Passport& passport);

inline std::chrono::system_clock::time_point GrpcDeadline(double seconds) {
  return std::chrono::system_clock::now() +
         std::chrono::microseconds(static_cast<int64_t>(seconds * 1e6));
}

// `peer` is such as "the sidecar at host:7316".
absl::Status FromGrpc(const grpc::Status& status, const std::string& peer);

}  // namespace unstick

#endif  // UNSTICK_PROTO_GRPC_CHANNEL_H_
