// One subscriber, as the coordinator sees it.
#include <algorithm>
#include <optional>
#include <utility>

#include "bridge/coordinator/lag.h"
#include "bridge/coordinator/sessions.h"
#include "bridge/stats/statistics.h"
#include "model/names.h"
#include "proto/convert_cluster.h"

namespace unstick {
namespace {

// How often a wait for a version is broken off, for news of the subscriber.
constexpr double kWaitSliceSeconds = 0.5;

class SubscriberSession final : public SubscriberDialogue {
 public:
  SubscriberSession(Coordinator& coordinator, Cluster::HangUp hang_up)
      : coordinator_(coordinator), hang_up_(std::move(hang_up)) {}

  ~SubscriberSession() override {
    if (id_ == 0) return;
    if (status_.loading() != 0) {
      status_.clear_loading();
      status_.set_error(coordinator_.cluster().IsMember(sidecar_->id())
                            ? "it disconnected during a load"
                            : "its sidecar was lost during a load");
      coordinator_.subscribers().Update(id_, status_);
    }
    EndLease();
    coordinator_.subscribers().Leave(id_);
  }

  absl::StatusOr<v1::ConnectSubscriberResponse> Ask(
      const v1::ConnectSubscriberRequest& request,
      const Cancelled& cancelled) override {
    v1::ConnectSubscriberResponse response;
    const bool is_heartbeat =
        request.has_status() && request.status().loading() == status_.loading();
    if (!is_heartbeat) coordinator_.cluster().CountMessages(2);
    if (request.has_status()) {
      RETURN_IF_ERROR(Update(request));
    } else if (request.has_load() && id_ != 0) {
      readers_ = ReadersOf(request);
      const absl::Status outcome = Locate(request.load(), cancelled, response);
      if (!outcome.ok()) *response.mutable_failure() = ToProto(outcome);
    } else if (request.has_describe() && leased_) {
      Describe(request.describe(), *leased_, response);
    } else {
      return Invalid("out of order: send a status first");
    }
    return response;
  }

 private:
  absl::Status Update(const v1::ConnectSubscriberRequest& request) {
    if (id_ == 0) {
      ASSIGN_OR_RETURN(run_, RunName(request.run()));
      ASSIGN_OR_RETURN(sidecar_,
                       coordinator_.cluster().Tie(request.member(), hang_up_));
      joined_after_ = BeforeCurrent(coordinator_.CurrentVersion(run_));
    }
    const uint64_t was_loading = status_.loading();
    status_ = request.status();
    // The run may have been deleted since it joined, or since it loaded.
    const uint64_t incarnation = coordinator_.cluster().IncarnationOf(run_);
    if (std::exchange(incarnation_, incarnation) < incarnation && id_ != 0)
      joined_after_ = 0;
    if (request.has_incarnation() && request.incarnation() < incarnation)
      ForgetHeld(status_);
    coordinator_.DropForeignClaim(run_, status_);
    if (status_.lag_from() == 0) status_.set_lag_from(joined_after_);
    if (!status_.waiting()) wait_ends_.reset();
    if (was_loading != 0 && status_.loading() == 0 && status_.has_stages()) {
      coordinator_.statistics().NoteStages(run_, was_loading, status_.stages());
    }
    status_.set_sidecar(sidecar_->name());
    if (id_ == 0) id_ = coordinator_.subscribers().Add(run_, status_);
    if (status_.loading() == 0) EndLease();
    RETURN_IF_ERROR(AmendLease(request));
    coordinator_.subscribers().Update(id_, status_, readers_);
    return absl::OkStatus();
  }

  Readers ReadersOf(const v1::ConnectSubscriberRequest& request) const {
    if (request.subscription() == 0) return {};
    return {{{sidecar_->id(), request.subscription()}},
            request.copy_suffices()};
  }

  absl::Status AmendLease(const v1::ConnectSubscriberRequest& request) {
    const Readers readers = ReadersOf(request);
    const bool changed = std::exchange(readers_, readers) != readers;
    if (!leased_) return absl::OkStatus();
    if (changed) coordinator_.SetReaders(run_, leased_->lease, readers_);
    if (request.lease_seconds() == 0) return absl::OkStatus();
    RETURN_IF_ERROR(CheckSeconds("the lease", request.lease_seconds()));
    coordinator_.RenewLease(run_, leased_->lease, request.lease_seconds());
    return absl::OkStatus();
  }

  void EndLease() {
    if (leased_) coordinator_.EndLease(run_, leased_->lease);
    leased_.reset();
  }

  // Nothing, if the wait goes on. The sidecar then asks again.
  absl::StatusOr<std::optional<Coordinator::Leased>> WaitAWhile(
      const v1::Load& load, const Cancelled& cancelled) {
    const double timeout = load.timeout_seconds();
    const double slice = wait_ends_ ? kWaitSliceSeconds : 0;
    const Clock::time_point end = wait_ends_.value_or(After(timeout));
    const Clock::time_point pause = std::min(end, After(slice));
    if (!wait_ends_) current_when_asked_ = coordinator_.CurrentVersion(run_);
    ASSIGN_OR_RETURN(Wanted wanted, coordinator_.WantedBy(run_, load));
    wanted.readers = readers_;
    wanted.at_least = current_when_asked_;
    wanted.step_by = end;
    bool paused = false;
    absl::StatusOr<Coordinator::Leased> leased =
        coordinator_.Lease(run_, wanted, timeout, load.lease_seconds(), [&] {
          paused = Clock::now() >= pause;
          return paused || cancelled();
        });
    wait_ends_.reset();
    if (leased.ok()) return *std::move(leased);
    if (!paused || (Clock::now() >= end && !absl::IsCancelled(leased.status())))
      return leased.status();
    wait_ends_ = end;
    return std::nullopt;
  }

  absl::Status Locate(const v1::Load& load, const Cancelled& cancelled,
                      v1::ConnectSubscriberResponse& response) {
    RETURN_IF_ERROR(CheckSeconds("the timeout", load.timeout_seconds()));
    RETURN_IF_ERROR(CheckSeconds("the lease", load.lease_seconds()));
    if (load.version() > 0 && load.newer_than() > 0) {
      return Invalid("give either a version or newer_than, not both");
    }
    EndLease();
    ASSIGN_OR_RETURN(leased_, WaitAWhile(load, cancelled));
    if (!leased_) return absl::OkStatus();
    *response.mutable_version() = leased_->record;
    response.set_draft(leased_->draft);
    response.set_incarnation(leased_->incarnation);
    response.set_definition_number(leased_->definition_number);
    const std::vector<v1::Holder>& holders = leased_->placed->holders;
    for (size_t i = 0; i < holders.size(); ++i) {
      if (holders[i].id() == sidecar_->id()) {
        response.set_holds_shards(leased_->usable[i]);
      } else {
        response.set_others_hold(true);
      }
    }
    return absl::OkStatus();
  }

  static void Describe(const v1::ConnectSubscriberRequest::Describe& asked,
                       const Coordinator::Leased& leased,
                       v1::ConnectSubscriberResponse& response) {
    if (asked.digests()) response.set_digests(*leased.digests);
    if (asked.definition())
      *response.mutable_definition() =
          ToProto(*leased.placed->plan->definition, asked.files());
  }

  Coordinator& coordinator_;
  const Cluster::HangUp hang_up_;
  Cluster::Tether sidecar_;
  std::string run_;
  uint64_t id_ = 0;  // Among the subscribers. 0 before the first status.
  v1::SubscriberStatus status_;
  Readers readers_;
  std::optional<Coordinator::Leased> leased_;
  uint64_t joined_after_ = 0;  // Its lag counts from here until it has loaded.
  uint64_t incarnation_ = 0;
  std::optional<Clock::time_point> wait_ends_;
  uint64_t current_when_asked_ = 0;
};

}  // namespace

std::unique_ptr<SubscriberDialogue> MakeSubscriberSession(
    Coordinator& coordinator, Cluster::HangUp hang_up) {
  return std::make_unique<SubscriberSession>(coordinator, std::move(hang_up));
}

}  // namespace unstick
