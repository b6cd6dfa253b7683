#include "bridge/engines/status_board.h"

#include <google/protobuf/util/time_util.h>
#include <spdlog/spdlog.h>

#include <utility>

#include "base/text.h"
#include "bridge/coordinator/lag.h"
#include "proto/sync_words.h"

namespace unstick {

constexpr int kMostNames = 16;

StatusBoard::StatusBoard(const v1::EngineSpec& spec) {
  *status_.mutable_spec() = spec;
  status_.mutable_spec()->clear_api_key();
  status_.set_route(spec.route());
  status_.set_state(v1::ENGINE_STATE_WAITING);
}

v1::EngineStatus StatusBoard::Read() const {
  const MutexLock lock(mutex_);
  v1::EngineStatus status = status_;
  if (status.serving() == 0) {
    status.set_verification(v1::VERIFICATION_UNVERIFIED);
    status.clear_tensors_read_back();
    status.clear_tensors_received();
    status.clear_received();
  }
  return status;
}

Clock::time_point StatusBoard::since() const {
  const MutexLock lock(mutex_);
  return since_;
}

void StatusBoard::NoteAnswer() {
  const MutexLock lock(mutex_);
  if (!status_.has_last_seen()) since_ = Clock::now();
  *status_.mutable_last_seen() = TimestampNow();
}

void StatusBoard::NoteQuantizing(const std::string& method) {
  const MutexLock lock(mutex_);
  status_.set_quantizes(Printable(method));
}

void StatusBoard::NoteEmpty(uint64_t current) {
  const MutexLock lock(mutex_);
  if (std::exchange(placed_, true) && status_.lag_from() < current) return;
  status_.set_lag_from(BeforeCurrent(current));
  since_ = Clock::now();
}

void StatusBoard::Identify(const Identity& identity, v1::EngineRoute route) {
  const MutexLock lock(mutex_);
  status_.set_kind(identity.kind);
  status_.set_release(Printable(identity.release));
  status_.set_ranks(identity.ranks);
  status_.set_stale(Printable(identity.stale));
  status_.set_route(route);
}

void StatusBoard::Show(v1::EngineState state, uint64_t serving,
                       const std::string& error) {
  const MutexLock lock(mutex_);
  if (status_.state() == v1::ENGINE_STATE_ASLEEP) since_ = Clock::now();
  status_.set_state(state);
  status_.set_serving(serving);
  status_.set_error(Printable(error));
}

void StatusBoard::NoteFault(const std::string& fault, bool wrong_weights) {
  const MutexLock lock(mutex_);
  status_.set_last_fault(Printable(fault));
  status_.set_last_fault_is_wrong_weights(wrong_weights);
  if (wrong_weights) status_.set_wrong_weights(status_.last_fault());
  if (std::exchange(logged_, fault) == fault) return;
  spdlog::warn("engine {}: {}", Quoted(status_.spec().name()),
               status_.last_fault());
}

void StatusBoard::NoteSpacing(double seconds) {
  using google::protobuf::util::TimeUtil;
  const MutexLock lock(mutex_);
  *status_.mutable_spaced_until() =
      TimestampNow() +
      TimeUtil::MillisecondsToDuration(static_cast<int64_t>(1000 * seconds));
}

void StatusBoard::NoteLoad(uint64_t version, const Proof& proof,
                           double pause_seconds) {
  const MutexLock lock(mutex_);
  logged_.clear();
  status_.set_lag_from(version);
  status_.clear_error();
  status_.clear_wrong_weights();
  status_.set_verification(!proof.received.empty() ? v1::VERIFICATION_RECEIVED
                           : proof.read_back > 0   ? v1::VERIFICATION_READ_BACK
                                                 : v1::VERIFICATION_UNVERIFIED);
  status_.set_tensors_read_back(proof.read_back);
  status_.set_tensors_received(proof.received.size());
  status_.clear_received();
  for (const std::string& name : proof.received) {
    if (status_.received_size() < kMostNames) status_.add_received(name);
  }
  status_.set_loads(status_.loads() + 1);
  status_.set_pause_seconds(pause_seconds);
  spdlog::debug("engine {} serves version {}", Quoted(status_.spec().name()),
                version);
}

}  // namespace unstick
