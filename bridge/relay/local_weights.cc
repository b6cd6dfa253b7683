#include "bridge/relay/local_weights.h"

namespace unstick {

absl::StatusOr<LocalWeights> LocalWeights::Own(WeightStore& store,
                                               const std::string& run,
                                               uint64_t draft) {
  ASSIGN_OR_RETURN(const WeightStore::Pin pin, store.Access(run, draft));
  LocalWeights own;
  own.layout_ = {pin->storage, &pin->storage->holding};
  own.store_ = &store;
  own.run_ = run;
  own.draft_ = draft;
  return own;
}

absl::StatusOr<std::shared_ptr<const SharedBuffer>> LocalWeights::Access()
    const {
  if (copy_ == nullptr) {
    ASSIGN_OR_RETURN(const WeightStore::Pin pin, store_->Access(run_, draft_));
    return std::shared_ptr<const SharedBuffer>(pin, pin->buffer.get());
  }
  if (copy_->state == Copy::State::kWhole) return copy_->buffer;
  return Unavailable(
      "the sidecar's copy of the slices has made way for another version");
}

absl::StatusOr<std::shared_ptr<const SharedBuffer>> LocalWeights::Buffer()
    const {
  if (copy_ != nullptr) return Access();
  ASSIGN_OR_RETURN(const WeightStore::Pin pin, store_->Access(run_, draft_));
  return pin->buffer;
}

}  // namespace unstick
