#include "clients/cli/json_output.h"

#include <google/protobuf/util/time_util.h>

#include "clients/cli/json.h"
#include "proto/convert.h"
#include "proto/engine_words.h"

namespace unstick::cli {
namespace {

using google::protobuf::util::TimeUtil;

Json TextOrNull(const std::string& text) { return OrNull(!text.empty(), text); }

Json WeightsOf(const v1::Version& version) {
  const v1::Counts& counts = version.counts();
  return {{"step", version.step()},
          {"digest", version.digest()},
          {"seed", version.seed()},
          {"mode", ModeName(static_cast<Mode>(version.mode()))},
          {"format", FormatName(version)},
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
               {"weights_held", version.weights_held()},
               {"on_disk", version.on_disk()},
               {"pinned", version.pinned()},
               {"rollback_of",
                OrNull(version.rollback_of() > 0, version.rollback_of())},
               {"ledger_id", TextOrNull(version.ledger_id())}});
  return json;
}

Json ToJson(const v1::RunSummary& run) {
  return {{"name", run.name()},
          {"current", run.has_current() ? ToJson(run.current()) : Json()},
          {"publishers", run.publishers()},
          {"subscribers", run.subscribers()},
          {"engines", run.engines()},
          {"pinned", run.pinned()}};
}

Json ToJson(const v1::LaunchStatus& launch) {
  return {{"epoch", launch.epoch()},
          {"world_size", launch.world_size()},
          {"connected", launch.connected()},
          {"step", OrNull(launch.has_step(), launch.step())},
          {"waiting_for", launch.waiting_for()}};
}

Json ToJson(const v1::Lag& lag) {
  return {{"wanted", lag.wanted()},
          {"versions", lag.versions()},
          {"steps", lag.steps()},
          {"seconds", lag.seconds()}};
}

Json LoadStagesOf(const v1::Stages& stages) {
  return {{"transfer", stages.transfer()},
          {"load", stages.load()},
          {"verify", OrNull(stages.has_verify(), stages.verify())}};
}

Json ToJson(const v1::SubscriberStatus& status) {
  return {
      {"name", status.name()},
      {"rank", status.rank()},
      {"world_size", status.world_size()},
      {"connected", status.connected()},
      {"sidecar", status.sidecar()},
      {"transport", TransportName(status.transport())},
      {"loading", OrNull(status.loading() > 0, status.loading())},
      {"held", OrNull(status.held() > 0, status.held())},
      {"held_step", OrNull(status.held() > 0, status.held_step())},
      {"verification", VerificationName(status.verification())},
      {"tensors", status.tensors()},
      {"bytes", status.bytes()},
      {"bytes_delivered", status.bytes_delivered()},
      {"bytes_fetched", status.bytes_fetched()},
      {"bytes_streamed", status.bytes_streamed()},
      {"slices_stored", status.slices_stored()},
      {"slices_staged", TextOrNull(status.slices_staged())},
      {"load_seconds", OrNull(status.held() > 0, status.load_seconds())},
      {"error", OrNull(!status.error().empty(), status.error())},
      {"last_seen", TimeUtil::ToString(status.last_seen())},
      {"heartbeats", status.heartbeats()},
      {"left", status.left()},
      {"waiting", status.waiting()},
      {"by_number", status.by_number()},
      {"lag", OrNull(status.has_lag(), ToJson(status.lag()))},
      {"stages", OrNull(status.has_stages(), LoadStagesOf(status.stages()))},
      {"wrong_weights", TextOrNull(status.wrong_weights())}};
}

Json ToJson(const v1::Sidecar& sidecar) {
  return {{"id", sidecar.id()},
          {"name", sidecar.name()},
          {"ledger_id", sidecar.ledger_id()},
          {"release", sidecar.release()},
          {"device", sidecar.device()},
          {"kernel", sidecar.kernel()},
          {"gpu", OrNull(!sidecar.gpu().empty(), sidecar.gpu())},
          {"gpu_problem", TextOrNull(sidecar.gpu_problem())},
          {"memory_used", sidecar.memory_used()},
          {"memory_budget", sidecar.memory_budget()},
          {"staging_used", sidecar.staging_used()},
          {"gpu_used", sidecar.gpu_used()},
          {"released", sidecar.released()}};
}

Json ToJson(const v1::MemberStatus& member) {
  return {{"sidecar", ToJson(member.sidecar())},
          {"host", member.host()},
          {"addresses", member.addresses()},
          {"link", OrNull(!member.link().empty(), member.link())},
          {"network", TextOrNull(member.network())},
          {"lost", OrNull(!member.lost().empty(), member.lost())},
          {"last_seen", TimeUtil::ToString(member.last_seen())},
          {"bytes_sent", member.bytes_sent()},
          {"bytes_received", member.bytes_received()},
          {"disk_failure", TextOrNull(member.disk_failure())}};
}

Json ToJson(const v1::EngineStatus& engine) {
  const v1::EngineSpec& spec = engine.spec();
  return {{"name", spec.name()},
          {"url", spec.url()},
          {"run", spec.run()},
          {"kind", TextOrNull(engine.kind())},
          {"release", TextOrNull(engine.release())},
          {"route", RouteName(engine.route())},
          {"ranks", OrNull(engine.ranks() > 0, engine.ranks())},
          {"in_flight", InFlightName(spec.in_flight())},
          {"in_turn", TextOrNull(spec.in_turn())},
          {"serve_share", OrNull(spec.has_serve_share(), spec.serve_share())},
          {"spaced_until", OrNull(engine.has_spaced_until(),
                                  TimeUtil::ToString(engine.spaced_until()))},
          {"state", StateName(engine.state())},
          {"serving", OrNull(engine.serving() > 0, engine.serving())},
          {"verification", VerificationName(engine.verification())},
          {"tensors_read_back", engine.tensors_read_back()},
          {"tensors_received", engine.tensors_received()},
          {"received", engine.received()},
          {"error", TextOrNull(engine.error())},
          {"last_fault", TextOrNull(engine.last_fault())},
          {"quantizes", TextOrNull(engine.quantizes())},
          {"stale", TextOrNull(engine.stale())},
          {"loads", engine.loads()},
          {"pause_seconds", OrNull(engine.loads() > 0, engine.pause_seconds())},
          {"last_seen", OrNull(engine.has_last_seen(),
                               TimeUtil::ToString(engine.last_seen()))},
          {"lag", OrNull(engine.has_lag(), ToJson(engine.lag()))},
          {"wrong_weights", TextOrNull(engine.wrong_weights())}};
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

std::string RunJson(const v1::RunSummary& run) { return Line(ToJson(run)); }

std::string RunsJson(std::span<const v1::RunSummary> runs) {
  return Line(ListOf(runs));
}

std::string SidecarJson(const v1::Sidecar& sidecar) {
  return Line(ToJson(sidecar));
}

std::string EngineJson(const v1::EngineStatus& engine) {
  return Line(ToJson(engine));
}

std::string EnginesJson(std::span<const v1::EngineStatus> engines) {
  return Line(ListOf(engines));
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
         {"engines", ListOf(run.engines())},
         {"gave_way", TextOrNull(run.gave_way())},
         {"disagreement", TextOrNull(run.disagreement())},
         {"last_refusal",
          OrNull(!run.last_refusal().empty(), run.last_refusal())}});
  }
  const std::string& failure = status.last_link_failure();
  return Line(
      {{"sidecar", ToJson(status.sidecar())},
       {"members", ListOf(status.members())},
       {"generation", OrNull(status.generation() > 0, status.generation())},
       {"messages", status.messages()},
       {"last_link_failure", OrNull(!failure.empty(), failure)},
       {"runs", runs}});
}

}  // namespace unstick::cli
