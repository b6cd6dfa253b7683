#include "bridge/sidecar/membership.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/text.h"
#include "bridge/disk/disk_store.h"
#include "proto/convert.h"

namespace unstick {
namespace {

constexpr double kGreetingSeconds = 10;
constexpr double kStopSeconds = 0.05;  // How soon a stop is noticed.
// Below the clients' grace, so that they learn the reason.
constexpr double kEngageSeconds = 2.5;

// The coordinator answers by hanging up.
void SayGoodbye(MemberConnection& connection, v1::MemberStatus last) {
  v1::ConnectMemberRequest request;
  *request.mutable_heartbeat() = std::move(last);
  request.mutable_heartbeat()->set_stopped(true);
  connection.Send(std::move(request));
  const Clock::time_point deadline = After(1);
  while (Clock::now() < deadline && connection.Receive(deadline).ok()) {
  }
}

}  // namespace

void Membership::Start(v1::Hello hello, Figures figures) {
  hello_ = std::move(hello);
  hello_.set_keeps_weights(disk_store_ != nullptr);
  figures_ = std::move(figures);
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

absl::Status Membership::State() const {
  const MutexLock lock(mutex_);
  return state_;
}

v1::Welcome Membership::welcome() const {
  const MutexLock lock(mutex_);
  return welcome_;
}

absl::Status Membership::Engage(
    const std::function<absl::Status(MemberConnection&)>& attempt,
    const Cancelled& cancelled) {
  absl::Status status;
  Poll(After(kEngageSeconds), [&] {
    std::shared_ptr<MemberConnection> connection;
    {
      const MutexLock lock(mutex_);
      connection = connection_;
      status = state_;
    }
    if (connection != nullptr) status = attempt(*connection);
    return !absl::IsUnavailable(status) || cancelled();
  });
  return status;
}

void Membership::Tell(v1::ConnectMemberRequest request) {
  std::shared_ptr<MemberConnection> connection;
  {
    const MutexLock lock(mutex_);
    connection = connection_;
  }
  if (connection != nullptr) connection->Send(std::move(request));
}

void Membership::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const std::shared_ptr<MemberConnection> connection =
        channel_.ConnectMember();
    const absl::Status ended = Serve(connection, stop);
    bool was_member = false;
    bool is_news = false;
    {
      const MutexLock lock(mutex_);
      was_member = std::exchange(connection_, nullptr) != nullptr;
      is_news = std::exchange(state_, ended) != ended;
    }
    connection->Close();
    relay_.Suspend(ended);
    if (stop.stop_requested() || !absl::IsUnavailable(ended)) return;
    if (is_news) spdlog::warn("{}; trying again", MessageOf(ended));
    if (!was_member) SleepUnlessStopped(0.2, stop);
  }
}

absl::StatusOr<v1::Welcome> Membership::Greet(MemberConnection& connection,
                                              const std::stop_token& stop) {
  ASSIGN_OR_RETURN(*hello_.mutable_ip(), channel_.LocalIp());
  *hello_.mutable_member() = figures_();
  v1::ConnectMemberRequest request;
  *request.mutable_hello() = hello_;
  connection.Send(std::move(request));
  const Clock::time_point deadline = After(kGreetingSeconds);
  while (Clock::now() < deadline && !stop.stop_requested()) {
    const auto answer = connection.Receive(After(kStopSeconds));
    if (absl::IsUnavailable(answer.status())) {
      // Any other message has a hint at the cause.
      if (MessageOf(answer.status()).starts_with("lost ")) break;
      return answer.status();
    }
    if (absl::IsUnimplemented(answer.status())) {
      return Refused("cannot join {}: it is a member, not a coordinator",
                     channel_.Name());
    }
    RETURN_IF_ERROR(
        WithContext("cannot join " + channel_.Name(), answer.status()));
    if (const auto& order = *answer) return order->welcome();
  }
  return Unavailable("{} does not answer", channel_.Name());
}

void Membership::Obey(const v1::ConnectMemberResponse& order,
                      const unstick::Tell& tell) {
  if (order.has_retain()) store_.Apply(order.retain());
  if (order.has_deletion()) store_.Forget(order.deletion());
  v1::ConnectMemberRequest answer;
  if (order.has_survey()) {
    const v1::Survey& survey = order.survey();
    answer.mutable_surveyed()->set_id(survey.id());
    const absl::Status room =
        survey.pinning() == 0
            ? absl::OkStatus()
            : store_.SecurePinned(survey.label().run(), survey.pinning());
    if (!room.ok())
      *answer.mutable_surveyed()->mutable_cannot_pin() = ToProto(room);
    if (disk_store_ == nullptr) tell(answer);
  }
  if (disk_store_ == nullptr) return;
  if (order.has_restore()) disk_store_->Restore(order.restore(), tell);
  if (order.has_deletion()) disk_store_->Delete(order.deletion());
  if (order.has_prune()) disk_store_->Prune(order.prune());
  if (order.has_survey())
    disk_store_->Survey(order.survey().label(), std::move(answer), tell);
}

absl::Status Membership::Serve(
    const std::shared_ptr<MemberConnection>& connection,
    const std::stop_token& stop) {
  ASSIGN_OR_RETURN(const v1::Welcome welcome, Greet(*connection, stop));
  const double timeout = welcome.peer_timeout_seconds();
  store_.StartTerm(welcome.term());
  const auto tell = [connection](v1::ConnectMemberRequest news) {
    connection->Send(std::move(news));
  };
  relay_.Resume(tell, hello_.ip(), timeout);
  for (const v1::Deletion& deletion : welcome.deletions())
    store_.Forget(deletion);
  if (disk_store_ != nullptr) disk_store_->TakeWelcome(welcome);
  for (v1::Eviction& eviction : store_.UnconfirmedEvictions()) {
    v1::ConnectMemberRequest news;
    *news.mutable_eviction() = std::move(eviction);
    tell(std::move(news));
  }
  {
    const MutexLock lock(mutex_);
    state_ = absl::OkStatus();
    welcome_ = welcome;
    welcome_.clear_deletions();
    connection_ = connection;
  }
  if (!channel_.in_process()) {
    spdlog::info("joined {} as {}", channel_.Name(), Quoted(welcome.name()));
  }

  const double interval = std::min(timeout / 8, 1.0);
  // Counting beats forgives a pause of our own. They have their own thread,
  // since closing a link can take seconds.
  std::atomic<int> unanswered = 0;
  const std::jthread heart([&](const std::stop_token& done) {
    while (SleepUnlessStopped(interval, done)) {
      v1::ConnectMemberRequest request;
      *request.mutable_heartbeat() = figures_();
      for (v1::Progress& one : relay_.Progress())
        *request.add_progress() = std::move(one);
      ++unanswered;
      connection->Send(std::move(request));
    }
  });
  while (!stop.stop_requested()) {
    auto next = connection->Receive(After(kStopSeconds));
    if (!next.ok()) return Unavailable("lost {}", channel_.Name());
    std::optional<v1::ConnectMemberResponse>& order = *next;
    if (!order && unanswered * interval > timeout && !channel_.in_process()) {
      return Unavailable("{} has been silent for {} s", channel_.Name(),
                         timeout);
    }
    if (!order) continue;
    unanswered = 0;
    Obey(*order, tell);
    relay_.Obey(*std::move(order));
  }
  if (in_order_ && !channel_.in_process()) SayGoodbye(*connection, figures_());
  return Unavailable("this sidecar is stopping");
}

}  // namespace unstick
