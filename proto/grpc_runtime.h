// Keeps gRPC running until the process ends.
#ifndef UNSTICK_PROTO_GRPC_RUNTIME_H_
#define UNSTICK_PROTO_GRPC_RUNTIME_H_

#include <grpc/grpc.h>

#include <mutex>

namespace unstick {

// Otherwise it shuts down with its last channel or server, and once a write
// has blocked, that waits up to ten seconds for a background poller.
inline void KeepGrpcRunning() {
  static std::once_flag once;
  std::call_once(once, grpc_init);
}

}  // namespace unstick

#endif  // UNSTICK_PROTO_GRPC_RUNTIME_H_
