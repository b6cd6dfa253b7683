// Whether deltas save one subscriber time, by how long its loads have taken.
#ifndef UNSTICK_BRIDGE_SIDECAR_DELTA_CHOICE_H_
#define UNSTICK_BRIDGE_SIDECAR_DELTA_CHOICE_H_

#include <cstdint>

namespace unstick {

class DeltaChoice {
 public:
  void Note(bool with_deltas, uint64_t bytes, double seconds) {
    if (bytes < kLeastBytes) return;
    (with_deltas ? with_deltas_ : whole_) =
        seconds / static_cast<double>(bytes);
    ++loads_;
  }

  bool Worthwhile() const {
    if (whole_ < kCoding) return false;
    if (with_deltas_ == 0) return true;
    // Links and updates change, so the slower way gets another try. On a slow
    // link, only deltas do.
    const bool retry = loads_ % kRetryEvery == 0;
    if (with_deltas_ >= whole_) return retry;
    return !retry || whole_ > 2 * with_deltas_;
  }

 private:
  // The time of a smaller load says nothing of the link.
  static constexpr uint64_t kLeastBytes = 1 << 20;
  static constexpr uint64_t kRetryEvery = 16;
  static constexpr double kCoding = 1e-9;

  // In seconds for each byte, like kCoding. 0 if not known.
  double whole_ = 0;
  double with_deltas_ = 0;
  uint64_t loads_ = 0;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_SIDECAR_DELTA_CHOICE_H_
