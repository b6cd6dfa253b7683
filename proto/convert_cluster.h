// As convert.h, for what sidecars and the coordinator tell each other.
#ifndef UNSTICK_PROTO_CONVERT_CLUSTER_H_
#define UNSTICK_PROTO_CONVERT_CLUSTER_H_

#include <string>

#include "model/placement.h"
#include "proto/convert.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

v1::Holding ToProto(const Holding& holding);
absl::StatusOr<Holding> FromProto(const v1::Holding& message,
                                  const Manifest& manifest);

// A holding as the bytes of its message, which are cheap to share and compare.
std::string Serialized(const Holding& holding);
absl::StatusOr<Holding> ParseHolding(const std::string& bytes,
                                     const Manifest& manifest);

}  // namespace unstick

#endif  // UNSTICK_PROTO_CONVERT_CLUSTER_H_
