// The planner: from who holds and who wants which parts of a version, to a
// schedule by which each byte leaves its source once and enters a host once.
#ifndef UNSTICK_MODEL_SCHEDULE_H_
#define UNSTICK_MODEL_SCHEDULE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "model/placement.h"

namespace unstick {

// Where a buffer is. Sidecars of one host can map each other's.
struct Site {
  size_t sidecar = 0;
  size_t host = 0;
  uint64_t subscription = 0;  // 0: the shards of the sidecar's own ranks.
};

struct Source {
  Site site;
  const Holding* holding = nullptr;
  bool avoided = false;  // Its link is used only for what nobody else has.
};

// It is not sent what its sidecar has in its own shards.
struct Receiver {
  Site site;
  const Holding* slices = nullptr;  // Those that are the same share a pointer.
};

// What one source has for one set of receivers.
struct Bundle {
  struct Stop {
    size_t receiver = 0;
    uint64_t offset = 0;  // Of the bundle, in that receiver's copy.
    // If it is mapped: from this stop of the chain, or else from the source.
    std::optional<size_t> lender = {};
  };

  size_t source = 0;
  Holding cells;
  std::vector<const Extent*>
      origins;               // For each cell, in the source's holding.
  std::vector<Stop> chain;   // One on each host that the links reach.
  std::vector<Stop> mapped;  // The others.
  uint64_t piece_size = 0;
};

struct Schedule {
  uint64_t steps = 1;  // No bundle has more pieces.
  std::vector<Bundle> bundles;
  // For each receiver: the size of its copy, and whether that has all its
  // slices, without its sidecar's own shards.
  std::vector<uint64_t> sizes;
  std::vector<bool> whole;
};

// Fellow receivers are preferred to the trainers, and the first of them to the
// later ones. A sidecar moves about `bucket_size` each way in a step at most.
absl::StatusOr<Schedule> PlanSchedule(const Manifest& manifest,
                                      std::span<const Source> sources,
                                      std::span<const Receiver> receivers,
                                      uint64_t bucket_size);

// Every `every`th piece of a bundle, from `first` on, and its way.
struct Path {
  uint32_t first = 0;
  uint32_t every = 1;
  std::vector<size_t> stops;  // Positions in the chain.
};

// Odd pieces go along a chain backwards. Every receiver is then fed by another,
// whose backlog shows which of them is slow.
std::vector<Path> PathsOf(const Bundle& bundle);

// Adds a bundle's cells, which start at `offset`, to the layout of a copy.
void Append(const Holding& cells, uint64_t offset, Holding& copy);
Holding CopyOf(const Schedule& schedule, size_t receiver);

}  // namespace unstick

#endif  // UNSTICK_MODEL_SCHEDULE_H_
