#include <utility>

#include "bridge/coordinator/sessions.h"

namespace unstick {

absl::Status MemberSession::Handle(v1::ConnectMemberRequest request) {
  Cluster& cluster = coordinator_.cluster();
  if (request.has_hello() != (member_ == nullptr)) {
    return Invalid("out of order: send Hello once, and first");
  }
  if (request.has_hello()) {
    const std::string& id = request.hello().member().sidecar().id();
    RETURN_IF_ERROR(cluster.Admit(request.hello(), in_process_, orders_));
    ASSIGN_OR_RETURN(member_, cluster.Tie(id, hang_up_));
    coordinator_.Remind(id);
  } else if (request.has_eviction()) {
    coordinator_.NoteEviction(member_->id(), request.eviction());
  } else if (request.has_restored()) {
    coordinator_.TakeRestored(member_->id(), request.restored());
  } else {
    cluster.Take(member_->id(), *orders_, std::move(request));
  }
  return absl::OkStatus();
}

void MemberSession::Close() {
  if (member_ != nullptr) coordinator_.cluster().Leave(member_->id(), *orders_);
  orders_->Close(Unavailable("the membership has ended"));
}

}  // namespace unstick
