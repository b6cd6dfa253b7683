#include "bridge/sidecar/stored_slices.h"

#include <utility>
#include <vector>

#include "bridge/sidecar/slices.h"
#include "model/limits.h"
#include "model/load_plan.h"
#include "proto/convert.h"

namespace unstick {

void StoredSlices::Replace(std::shared_ptr<const Layout> layout) {
  if (layout_ != layout) definition_number_ = 0;
  layout_ = std::move(layout);
}

void StoredSlices::Declare(std::shared_ptr<const Layout> layout) {
  declared_ = layout != nullptr;
  new_parts_ = {};
  known_parts_.clear();
  if (!declared_) share_ = nullptr;
  if (!declared_ || layout_ == nullptr || *layout_ != *layout)
    Replace(std::move(layout));
}

void StoredSlices::NoteWholeLoad(std::shared_ptr<const Layout> layout) {
  if (declared_) return;
  known_parts_.clear();
  Replace(std::move(layout));
}

void StoredSlices::NotePart(const Layout& layout) {
  if (declared_ || known_parts_.size() >= kMaxShardsPerRank) return;
  const size_t before = new_parts_.shards.size();
  for (const Shard& slice : layout.shards) {
    v1::Shard key;
    key.set_name(slice.name);
    SetRegion(slice.region, key);
    if (known_parts_.insert(key.SerializeAsString()).second)
      new_parts_.shards.push_back(slice);
  }
  if (new_parts_.shards.size() == before) return;
  new_parts_.ties.insert(new_parts_.ties.end(), layout.ties.begin(),
                         layout.ties.end());
}

void StoredSlices::EndParts() {
  if (new_parts_.shards.empty()) return;
  Layout all = std::exchange(new_parts_, {});
  if (layout_ != nullptr) {
    all.shards.insert(all.shards.end(), layout_->shards.begin(),
                      layout_->shards.end());
    all.ties.insert(all.ties.end(), layout_->ties.begin(), layout_->ties.end());
  }
  Replace(std::make_shared<const Layout>(std::move(all)));
}

bool StoredSlices::IsStale() const {
  return declared_ &&
         (definition_number_ == 0 || (share_ != nullptr && share_->HasEnded()));
}

absl::Status StoredSlices::Update(const Lease& lease,
                                  const std::optional<LocalWeights>& own) {
  static const auto nothing = std::make_shared<const Holding>();
  const std::shared_ptr<const Holding>& held = own ? own->layout() : nothing;
  if (definition_number_ == lease.definition_number &&
      others_hold_ == lease.others_hold && (own_ == held || *own_ == *held) &&
      refusal_.empty() && (share_ == nullptr || !share_->HasEnded())) {
    return absl::OkStatus();
  }
  definition_number_ = lease.definition_number;
  others_hold_ = lease.others_hold;
  own_ = held;
  refusal_.clear();
  // It lives on meanwhile, in case the slices are the same.
  std::unique_ptr<Subscriptions::Share> before = std::move(share_);
  if (layout_ == nullptr) return absl::OkStatus();
  const absl::StatusOr<Slices> slices =
      Slices::Match(lease.definition, layout_);
  if (!slices.ok()) {
    const bool was_declared = declared_;
    Declare(nullptr);
    return was_declared ? slices.status() : absl::OkStatus();
  }
  if (!lease.others_hold) return absl::OkStatus();

  const Manifest& manifest = lease.definition->manifest;
  const std::vector<Want> wants =
      slices->Wants(std::vector<bool>(slices->count(), true));
  const Subscriptions::Slices wanted = {
      lease.run, lease.definition_number, lease.definition,
      SlicesToReceive(manifest, *held, wants)};
  if (wanted.extents.extents.empty()) return absl::OkStatus();
  if (!sidecar_.stores_slices) {
    refusal_ = "its sidecar has --receive stream";
    return absl::OkStatus();
  }
  suffices_ =
      !own || wanted.extents == SlicesToReceive(manifest, *nothing, wants);
  auto share = sidecar_.subscriptions.Subscribe(wanted);
  if (!share.ok() && std::exchange(before, nullptr) != nullptr)
    share = sidecar_.subscriptions.Subscribe(wanted);
  refusal_ = MessageOf(share.status());
  if (!share.ok()) return absl::OkStatus();
  // The old share knows which failures came before this lease.
  const bool is_same =
      before != nullptr && before->number() == (*share)->number();
  share_ = is_same ? std::move(before) : *std::move(share);
  return absl::OkStatus();
}

}  // namespace unstick
