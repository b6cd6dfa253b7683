// Follows one run's sample from version to version, and sums it. The sums are
// taken in the sample's own order, so no sharding changes a bit of them. It has
// no locks or I/O.
#ifndef UNSTICK_BRIDGE_STATS_TRACKER_H_
#define UNSTICK_BRIDGE_STATS_TRACKER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "bridge/stats/history.h"
#include "bridge/stats/observed_version.h"
#include "figures/sample.h"
#include "unstick/v1/sticking_records.pb.h"

namespace unstick {

struct Summed {
  v1::TotalsRecord totals;
  DetailWriter detail;
};

class Tracker {
 public:
  Tracker(std::shared_ptr<const Definition> definition,
          std::optional<uint64_t> sample_every);

  // Samples compare only if this is equal.
  uint64_t fingerprint() const { return fingerprint_; }
  uint64_t size() const { return first_slot_.back(); }

  // The ranks' parts of the sample, put in its order.
  absl::StatusOr<std::vector<float>> Merge(
      const ObservedVersion& observed) const;

  void SetBase(uint64_t version, uint64_t step, std::vector<float> masters);
  // Masters on the grid are watched from the next version on, not the base.
  void DropAnchors() { anchored_.assign(anchored_.size(), false); }
  // These two need a base. `last` is that of the run's previous version.
  bool IsContinuedBy(const v1::Course& last, uint64_t step,
                     std::span<const float> masters) const;
  Summed Advance(const ObservedVersion& observed, std::vector<float> masters);

 private:
  struct Snapshot {
    uint64_t version = 0;
    uint64_t step = 0;
    Draw draw = {};
    std::vector<float> masters = {};
    std::vector<uint16_t> served = {};
    std::vector<Tally> tallies = {};
  };

  Snapshot Serve(uint64_t version, uint64_t step,
                 std::vector<float> masters) const;
  TensorSums Sum(size_t tensor, const Snapshot& now, bool follows) const;
  bool HasMoved(const Snapshot& now) const;
  v1::GridSigns WatchGrid(const Snapshot& now);

  const std::vector<Tensor>& tensors() const {
    return definition_->manifest.tensors();
  }
  template <typename Values>
  auto Slots(size_t tensor, Values& values) const {
    return std::span(values).subspan(first_slot_[tensor],
                                     samples_[tensor].size());
  }

  std::shared_ptr<const Definition> definition_;
  uint64_t every_;
  uint64_t fingerprint_;
  std::vector<TensorSample> samples_;
  // For each tensor, and then the end.
  std::vector<uint64_t> first_slot_ = {0};

  Snapshot base_;
  Snapshot previous_;
  // In bf16: each tensor's masters at the base, or since they are on the grid.
  std::vector<uint16_t> anchors_;
  std::vector<bool> anchored_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_STATS_TRACKER_H_
