// A schedule as each sidecar is told it. Compiling is pure, and can take
// seconds.
#ifndef UNSTICK_BRIDGE_ROUNDS_COMPILED_SCHEDULE_H_
#define UNSTICK_BRIDGE_ROUNDS_COMPILED_SCHEDULE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "bridge/coordinator/holdings.h"
#include "bridge/rounds/generations.h"
#include "model/schedule.h"

namespace unstick {

struct CompiledSchedule;

// Equal requests give equal schedules.
struct ScheduleRequest {
  struct Member {
    std::string name;
    std::string host;  // The same for those that map each other's buffers.
    std::string socket;
    std::string loan_key;
    uint64_t bucket_size = 0;

    bool operator==(const Member&) const = default;
  };
  // A holder of the version, or with a subscription a copy of it.
  struct From {
    SubscriptionId id;
    uint64_t schedule = 0;  // By which the copy came.
    size_t position = 0;    // Among the holders, or that schedule's receivers.
    bool avoided = false;

    bool operator==(const From&) const = default;
  };
  struct To {
    SubscriptionId id;
    std::shared_ptr<const std::string> slices;  // Those alike share a pointer.

    bool operator==(const To&) const = default;
  };

  std::shared_ptr<const Placed> placed;
  std::map<std::string, Member> members = {};  // By id.
  std::vector<From> sources = {};
  std::vector<To> receivers = {};

  bool operator==(const ScheduleRequest&) const = default;
};

struct CompiledSchedule {
  // What one member is ordered to do.
  struct Part {
    v1::Duties duties;  // Until its first order.
    std::vector<std::string> peers;
    std::string supplier;  // One of those from which it receives, if any.
  };

  uint64_t number = 0;
  ScheduleRequest request;
  Schedule schedule;  // Without its cells' origins.
  std::map<std::string, Part> parts;
  MemberIds linked;    // Those that use a link.
  MemberIds involved;  // With those that only lend.
  bool was_sent = false;
};

// By number. It must have those that the request's sources name.
using EarlierSchedules =
    std::map<uint64_t, std::shared_ptr<const CompiledSchedule>>;

absl::StatusOr<std::unique_ptr<CompiledSchedule>> Compile(
    ScheduleRequest request, const EarlierSchedules& earlier);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ROUNDS_COMPILED_SCHEDULE_H_
