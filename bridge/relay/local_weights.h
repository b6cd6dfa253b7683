// Weights of one version that are in this sidecar: the shards of its own ranks,
// or a copy that it has received.
#ifndef UNSTICK_BRIDGE_RELAY_LOCAL_WEIGHTS_H_
#define UNSTICK_BRIDGE_RELAY_LOCAL_WEIGHTS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "bridge/sidecar/weight_store.h"

namespace unstick {

// One version of a subscription's slices. Whoever has a pointer to it counts as
// a reader, whose copy is the last to be overwritten.
struct Copy {
  enum class State : uint8_t {
    kArriving,
    kLanded,  // What came over the links is there, and has been checked.
    kWhole,
    kGone,
  };

  uint64_t draft = 0;
  uint64_t round = 0;
  std::shared_ptr<const Holding> layout;
  std::shared_ptr<SharedBuffer> buffer;
  std::vector<Digest> digests;  // Of its extents, as they arrived.
  std::atomic<State> state = State::kArriving;
};

class LocalWeights {
 public:
  static absl::StatusOr<LocalWeights> Own(WeightStore& store,
                                          const std::string& run,
                                          uint64_t draft);
  explicit LocalWeights(std::shared_ptr<const Copy> copy)
      : layout_(copy->layout), copy_(std::move(copy)) {}

  const std::shared_ptr<const Holding>& layout() const { return layout_; }
  bool IsLaidOutLike(const LocalWeights& other) const {
    return layout_ == other.layout_ || *layout_ == *other.layout_;
  }
  // Null for the sidecar's own shards.
  const Copy* copy() const { return copy_.get(); }

  // If it succeeds, the buffer has had these weights ever since they came. Hold
  // the result for one pass only, and ask again before trusting what was read.
  absl::StatusOr<std::shared_ptr<const SharedBuffer>> Access() const;
  // The same for a client to map. It keeps the memory alive, but not its
  // content.
  absl::StatusOr<std::shared_ptr<const SharedBuffer>> Buffer() const;

 private:
  LocalWeights() = default;

  std::shared_ptr<const Holding> layout_;
  std::shared_ptr<const Copy> copy_;
  WeightStore* store_ = nullptr;
  std::string run_;
  uint64_t draft_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_RELAY_LOCAL_WEIGHTS_H_
