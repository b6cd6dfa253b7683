#include "clients/cli/json_output.h"

#include <google/protobuf/util/time_util.h>

#include <nlohmann/json.hpp>

#include "proto/convert.h"

namespace unstick::cli {
namespace {

using Json = nlohmann::ordered_json;
using google::protobuf::util::TimeUtil;

std::string Line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

template <typename T>
Json OrNull(bool present, const T& value) {
  return present ? Json(value) : Json();
}

Json WeightsOf(const v1::Version& version) {
  const v1::Counts& counts = version.counts();
  return {{"step", version.step()},
          {"digest", version.digest()},
          {"seed", version.seed()},
          {"mode", ModeName(static_cast<Mode>(version.mode()))},
          {"redraw_every", version.redraw_every()},
          {"tensors", version.tensors()},
          {"bytes", version.bytes()},
          {"counts",
           {{"rounded", counts.rounded()},
            {"changed", OrNull(counts.has_changed(), counts.changed())},
            {"on_grid", counts.on_grid()},
            {"saturated", counts.saturated()}}}};
}

Json ToJson(const v1::Version& version) {
  Json json = {{"run", version.run()}, {"version", version.number()}};
  json.update(WeightsOf(version));
  json.update({{"epoch", version.epoch()},
               {"world_size", version.world_size()},
               {"commit_time", TimeUtil::ToString(version.commit_time())},
               {"ingest_seconds", version.ingest_seconds()},
               {"round_seconds", version.round_seconds()},
               {"weights_held", version.weights_held()}});
  return json;
}

Json ToJson(const v1::LaunchStatus& launch) {
  return {{"epoch", launch.epoch()},
          {"world_size", launch.world_size()},
          {"connected", launch.connected()},
          {"step", OrNull(launch.has_step(), launch.step())},
          {"waiting_for", launch.waiting_for()}};
}

Json ToJson(const v1::SubscriberStatus& status) {
  return {{"name", status.name()},
          {"rank", status.rank()},
          {"world_size", status.world_size()},
          {"connected", status.connected()},
          {"transport", TransportName(status.transport())},
          {"loading", OrNull(status.loading() > 0, status.loading())},
          {"held", OrNull(status.held() > 0, status.held())},
          {"held_step", OrNull(status.held() > 0, status.held_step())},
          {"verification", VerificationName(status.verification())},
          {"tensors", status.tensors()},
          {"bytes", status.bytes()},
          {"load_seconds", OrNull(status.held() > 0, status.load_seconds())},
          {"error", OrNull(!status.error().empty(), status.error())},
          {"last_seen", TimeUtil::ToString(status.last_seen())}};
}

template <typename Messages>
Json ListOf(const Messages& messages) {
  Json list = Json::array();
  for (const auto& message : messages) list.push_back(ToJson(message));
  return list;
}

}  // namespace

std::string VersionJson(const v1::Version& version) {
  return Line(ToJson(version));
}

std::string RoundedJson(const v1::Version& version) {
  return Line(WeightsOf(version));
}

std::string VersionsJson(std::span<const v1::Version> versions) {
  return Line(ListOf(versions));
}

std::string StatusJson(const v1::GetStatusResponse& status) {
  Json runs = Json::array();
  for (const v1::RunStatus& run : status.runs()) {
    runs.push_back(
        {{"name", run.name()},
         {"current", run.has_current() ? ToJson(run.current()) : Json()},
         {"epoch", run.epoch()},
         {"launches", ListOf(run.launches())},
         {"subscribers", ListOf(run.subscribers())},
         {"last_refusal",
          OrNull(!run.last_refusal().empty(), run.last_refusal())}});
  }
  const v1::Sidecar& sidecar = status.sidecar();
  return Line({{"sidecar",
                {{"id", sidecar.id()},
                 {"ledger_id", sidecar.ledger_id()},
                 {"release", sidecar.release()},
                 {"device", sidecar.device()},
                 {"kernel", sidecar.kernel()},
                 {"memory_used", sidecar.memory_used()},
                 {"memory_budget", sidecar.memory_budget()}}},
               {"runs", runs}});
}

}  // namespace unstick::cli
