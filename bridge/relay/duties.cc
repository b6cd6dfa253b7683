#include "bridge/relay/duties.h"

#include <utility>

#include "model/schedule.h"
#include "proto/convert_cluster.h"

namespace unstick {
namespace {

absl::StatusOr<Holding> LentLayout(const Duty& duty, const Manifest& manifest) {
  const v1::Duty::Lender& lender = duty.message.lender();
  Holding layout;
  if (lender.arriving() && lender.offsets_size() == 1) {
    Append(duty.cells, lender.offsets(0), layout);
    return layout;
  }
  ASSIGN_OR_RETURN(layout, ParseHolding(lender.extents(), manifest));
  if (std::ssize(layout.extents) != lender.offsets_size())
    return Internal("a lender's offsets do not fit its extents");
  for (int i = 0; i < lender.offsets_size(); ++i)
    layout.extents[i].offset = lender.offsets(i);
  return layout;
}

absl::StatusOr<Duty> DutyOf(v1::Duty message, const Manifest& manifest,
                            const Duties::LayoutOf& layout_of) {
  Duty duty;
  ASSIGN_OR_RETURN(duty.cells, ParseHolding(message.cells(), manifest));
  ASSIGN_OR_RETURN(duty.moves, RouteCells(manifest, duty.cells, duty.cells));
  duty.message = std::move(message);
  if (duty.is_source()) {
    ASSIGN_OR_RETURN(const auto layout, layout_of(duty.message.subscription()));
    ASSIGN_OR_RETURN(duty.moves_from,
                     RouteCells(manifest, *layout, duty.cells));
  } else if (duty.message.has_lender()) {
    ASSIGN_OR_RETURN(const Holding layout, LentLayout(duty, manifest));
    ASSIGN_OR_RETURN(duty.moves_from, RouteCells(manifest, layout, duty.cells));
    duty.message.mutable_lender()->clear_extents();
  }
  duty.message.clear_cells();
  return duty;
}

}  // namespace

absl::StatusOr<Duties> Duties::Of(v1::Duties message,
                                  std::shared_ptr<const Definition> definition,
                                  const LayoutOf& layout_of) {
  Duties duties;
  duties.steps = message.steps();
  duties.peers.assign(message.peers().begin(), message.peers().end());
  std::map<uint64_t, Holding> copies;
  for (v1::Duty& one : *message.mutable_duties()) {
    ASSIGN_OR_RETURN(Duty duty,
                     DutyOf(std::move(one), definition->manifest, layout_of));
    duties.first_extent.emplace_back();
    if (!duty.is_source()) {
      Holding& copy = copies[duty.message.subscription()];
      duties.first_extent.back() = copy.extents.size();
      Append(duty.cells, duty.message.offset(), copy);
    }
    duties.all.push_back(std::move(duty));
  }
  for (auto& [subscription, layout] : copies) {
    duties.copies[subscription] =
        std::make_shared<const Holding>(std::move(layout));
  }
  duties.definition = std::move(definition);
  return duties;
}

}  // namespace unstick
