// One order, carried out: its copies are filled over the link, from their base
// and from lenders, and checked.
#ifndef UNSTICK_BRIDGE_RELAY_ORDER_TASK_H_
#define UNSTICK_BRIDGE_RELAY_ORDER_TASK_H_

#include <map>
#include <memory>
#include <stop_token>
#include <vector>

#include "bridge/relay/loans.h"
#include "bridge/relay/piece_relay.h"

namespace unstick {

// What all tasks share.
struct RelayParts {
  Device& device;
  WeightStore& store;
  Subscriptions& subscriptions;
  Loans& loans;
  uint64_t bucket_size;
};

// This sidecar's own shards for subscription 0, and otherwise its copy.
absl::StatusOr<LocalWeights> WeightsOf(const RelayParts& parts,
                                       const std::string& run, uint64_t draft,
                                       uint64_t subscription);

class OrderTask {
 public:
  // `link` is null if the order needs none.
  OrderTask(const RelayParts& parts, const v1::Order& order,
            const Duties& duties, Link* link, Meter& meter,
            std::stop_token stop)
      : parts_(parts),
        order_(order),
        duties_(duties),
        link_(link),
        meter_(meter),
        stop_(std::move(stop)) {}

  // What has not become whole is gone. After a failure it closes the link
  // first.
  ~OrderTask();

  // Adds the arrivals that failed by themselves to `outcome`.
  absl::Status Run(ByteCounts& counts, v1::Outcome& outcome);

 private:
  struct Arrival {
    std::shared_ptr<Copy> copy;
    absl::Status failure = {};
  };

  absl::Status SetUp();
  absl::Status Fill(ByteCounts& counts);
  absl::Status TakeUnchanged(size_t duty, const std::vector<bool>& sent);
  void Compare(size_t duty);
  absl::Status Borrow(size_t duty);
  absl::Status CopyCells(size_t duty, std::span<const Move> moves,
                         const std::byte* from);
  Arrival& ArrivalOf(size_t duty) {
    return arrivals_.at(duties_.all[duty].message.subscription());
  }

  const RelayParts& parts_;
  const v1::Order& order_;
  const Duties& duties_;
  Link* const link_;
  Meter& meter_;
  const std::stop_token stop_;
  std::map<uint64_t, Arrival> arrivals_;  // By subscription.
  std::vector<DutyEnd> ends_;
  bool succeeded_ = false;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_ORDER_TASK_H_
