// gRPC's side of TLS. Each handshake takes the gate's certificate of that
// moment, and strangers are turned away before a message is read, also from
// health and reflection. gRPC offers the first only in its C API, and the
// second only under TLS.
#ifndef UNSTICK_BRIDGE_SERVER_TLS_CREDENTIALS_H_
#define UNSTICK_BRIDGE_SERVER_TLS_CREDENTIALS_H_

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "bridge/access/gate.h"

namespace unstick {

// The gate has a certificate. Both must outlive the server.
std::shared_ptr<grpc::ServerCredentials> TlsCredentialsOf(Gate& gate);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SERVER_TLS_CREDENTIALS_H_
