// The transfers that one sidecar's duties come to in one round, and their
// order. It does no I/O.
//
// Both ends of a link work out the same transfers in the same order, so nothing
// but that order is needed to match them.
#ifndef UNSTICK_BRIDGE_RELAY_TRAFFIC_H_
#define UNSTICK_BRIDGE_RELAY_TRAFFIC_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "model/routes.h"
#include "unstick/v1/cluster.pb.h"

namespace unstick {

struct Duty {
  v1::Duty message;  // Without its serialized holdings.
  Holding cells;
  // The cells where they lie in the bundle.
  std::vector<Move> moves;
  // At the source, or with a lender: the same out of the buffer that has them.
  std::vector<Move> moves_from = {};

  bool is_source() const {
    return message.legs_size() > 0 && !message.legs(0).has_from();
  }
};

// One piece of a bundle on one leg, or else the digests of that leg's pieces.
struct Parcel {
  size_t duty = 0;
  int leg = 0;
  uint64_t step = 0;   // In which it leaves this sidecar. It comes one earlier.
  uint64_t start = 0;  // Of the piece, in the bundle.
  std::vector<ByteRange> ranges = {};  // None for the digests.
};

// For each cell, whether it crosses the links. `unchanged` is as in an Order.
std::vector<bool> CellsToSend(const Duty& duty, std::string_view unchanged);

// `sent` has CellsToSend for each duty. The parcels come in order.
std::vector<Parcel> ParcelsOf(std::span<const Duty> duties,
                              std::span<const std::vector<bool>> sent,
                              uint64_t steps);

// The sending or the receiving of a parcel.
struct Handover {
  size_t parcel = 0;
  bool send = false;
};
using HandoverGroup = std::vector<Handover>;
using HandoverQueue = std::vector<HandoverGroup>;

// Queues go on independently. In lockstep there is one, with a group for each
// step. Otherwise each peer has one for each direction.
std::vector<HandoverQueue> QueuesOf(std::span<const Duty> duties,
                                    std::span<const Parcel> parcels,
                                    bool in_lockstep);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_TRAFFIC_H_
