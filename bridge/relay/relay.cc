#include "bridge/relay/relay.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "proto/convert.h"

namespace unstick {

// A schedule that this sidecar has been sent.
struct Relay::Known {
  Mutex mutex;  // Held while the first round works the duties out.
  v1::Duties message ABSL_GUARDED_BY(mutex);
  std::shared_ptr<const Duties> duties ABSL_GUARDED_BY(mutex);
};

struct Relay::Running {
  v1::Order order;
  std::shared_ptr<Known> schedule;
  std::shared_ptr<Link> link;
  Meter meter;
  std::atomic<bool> finished = false;
  std::jthread thread;
};

void Relay::Resume(const Tell& tell, std::string ip, double peer_timeout) {
  tell_ = tell;
  links_.Resume(tell, std::move(ip), peer_timeout);
  parts_.subscriptions.Resume(tell);
}

void Relay::Suspend(const absl::Status& reason) {
  links_.Suspend();
  parts_.subscriptions.Suspend(reason);
  schedules_.clear();
  std::map<uint64_t, std::shared_ptr<Running>>
      ending;  // Joined after the lock.
  const MutexLock lock(mutex_);
  ending.swap(running_);
  for (const auto& [round, running] : ending) running->thread.request_stop();
}

void Relay::Obey(v1::ConnectMemberResponse order) {
  ForgetFinished();
  if (order.has_order()) {
    Begin(std::move(*order.mutable_order()));
  } else if (order.has_abort()) {
    // If it has a link, that is closed as well.
    const MutexLock lock(mutex_);
    const auto running = running_.find(order.abort());
    if (running != running_.end()) running->second->thread.request_stop();
  } else if (order.has_undelivered() || order.has_forget()) {
    parts_.subscriptions.Obey(order);
  } else if (order.has_deletion()) {
    const std::string& run = order.deletion().run();
    schedules_.erase(run);
    parts_.subscriptions.EndRun(run);
    parts_.loans.ForgetRun(run);
  } else {
    links_.Obey(order);
  }
}

void Relay::ForgetFinished() {
  const MutexLock lock(mutex_);
  std::erase_if(running_, [](const auto& entry) -> bool {
    return entry.second->finished;
  });
}

void Relay::Begin(v1::Order order) {
  const auto running = std::make_shared<Running>();
  auto& of_run = schedules_[order.run()];
  std::shared_ptr<Known>& known = of_run[order.schedule()];
  if (order.has_duties()) {
    known = std::make_shared<Known>();
    const MutexLock lock(known->mutex);
    known->message.Swap(order.mutable_duties());
  }
  running->schedule = known;
  std::erase_if(of_run, [&](const auto& entry) {
    return std::ranges::count(order.lasting(), entry.first) == 0;
  });
  running->link = links_.Find(order.generation());
  running->order = std::move(order);
  running->thread = std::jthread(
      [this, &running = *running, tell = tell_](const std::stop_token& stop) {
        CarryOut(running, stop, tell);
        running.link = nullptr;
        running.finished = true;
      });
  const MutexLock lock(mutex_);
  running_[running->order.round()] = running;
}

absl::StatusOr<Duties> Relay::WorkOut(const v1::Order& order,
                                      v1::Duties message) const {
  uint64_t subscription =
      order.arrivals().empty() ? 0 : order.arrivals(0).subscription();
  for (const v1::Duty& duty : message.duties())
    subscription = std::max(subscription, duty.subscription());
  std::shared_ptr<const Definition> definition;
  if (subscription != 0) {
    ASSIGN_OR_RETURN(definition,
                     parts_.subscriptions.DefinitionOf(subscription));
  } else {
    ASSIGN_OR_RETURN(const WeightStore::Pin pin,
                     parts_.store.Access(order.run(), order.draft()));
    definition = {pin->storage, &pin->storage->definition};
  }
  return Duties::Of(
      std::move(message), std::move(definition),
      [&](uint64_t source) -> absl::StatusOr<std::shared_ptr<const Holding>> {
        ASSIGN_OR_RETURN(const LocalWeights weights,
                         WeightsOf(parts_, order.run(), order.draft(), source));
        return weights.layout();
      });
}

absl::StatusOr<std::shared_ptr<const Duties>> Relay::DutiesOf(
    const Running& running) const {
  if (running.schedule == nullptr)
    return Internal("an order names no schedule");
  if (running.order.generation() != 0 && running.link == nullptr)
    return Internal("an order names no link");
  Known& known = *running.schedule;
  const MutexLock lock(known.mutex);
  if (known.duties == nullptr) {
    ASSIGN_OR_RETURN(Duties made, WorkOut(running.order, known.message));
    known.duties = std::make_shared<const Duties>(std::move(made));
    v1::Duties().Swap(&known.message);
  }
  return known.duties;
}

void Relay::CarryOut(Running& running, const std::stop_token& stop,
                     const Tell& tell) {
  v1::ConnectMemberRequest news;
  v1::Outcome& outcome = *news.mutable_outcome();
  outcome.set_round(running.order.round());
  const auto duties = DutiesOf(running);
  absl::Status status = duties.status();
  // It ends last, so that the coordinator hears of a failure from this sidecar,
  // and not from those whose link it breaks.
  std::optional<OrderTask> task;
  if (status.ok()) {
    status = task.emplace(parts_, running.order, **duties, running.link.get(),
                          running.meter, stop)
                 .Run(counts_, outcome);
  }
  if (!status.ok()) *outcome.mutable_failure() = ToProto(status);
  outcome.set_cannot_map(absl::IsUnimplemented(status));
  if (!absl::IsAborted(status)) tell(std::move(news));
}

std::vector<v1::Progress> Relay::Progress() {
  const MutexLock lock(mutex_);
  std::vector<v1::Progress> all;
  for (const auto& [round, running] : running_) {
    if (!running->finished) all.push_back(running->meter.Read(round));
  }
  return all;
}

}  // namespace unstick
