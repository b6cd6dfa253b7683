// The commands under `unstick engines`.
#include "base/text.h"
#include "clients/cli/commands.h"
#include "clients/cli/console.h"
#include "clients/cli/json_output.h"
#include "clients/cli/text_output.h"
#include "proto/engine_words.h"

namespace unstick::cli {
namespace {

absl::Status PrintEngines(const Arguments& arguments,
                          const std::vector<v1::EngineStatus>& engines) {
  if (arguments.json) return Print(EnginesJson(engines));
  return Print(engines.empty()
                   ? "No engines. Add one with `unstick engines add URL`.\n"
                   : EngineTable(engines));
}

}  // namespace

absl::Status AddEngine(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, 120));
  ASSIGN_OR_RETURN(const v1::EngineStatus engine,
                   connection->AddEngine(arguments.engine));
  if (arguments.json) return Print(EngineJson(engine));
  return Print(fmt::format(
      "added {} ({}) to run {}, by the {} route; `unstick engines wait` waits "
      "for its first load\n",
      Quoted(engine.spec().name()), DescribeServer(engine),
      Quoted(engine.spec().run()), RouteName(engine.route())));
}

absl::Status ListEngines(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, 10));
  ASSIGN_OR_RETURN(const auto status, connection->GetStatus(arguments.run));
  std::vector<v1::EngineStatus> engines;
  for (const v1::RunStatus& run : status.runs()) {
    engines.insert(engines.end(), run.engines().begin(), run.engines().end());
  }
  return PrintEngines(arguments, engines);
}

absl::Status RemoveEngine(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection, Connect(arguments, 60));
  ASSIGN_OR_RETURN(const v1::EngineStatus engine,
                   connection->RemoveEngine(arguments.engine.name()));
  if (arguments.json) return Print(EngineJson(engine));
  std::string left = "it is " + StateName(engine.state());
  if (engine.serving() > 0) {
    left = fmt::format("it goes on serving version {}", engine.serving());
  } else if (engine.state() == v1::ENGINE_STATE_FAILED) {
    left = "it may be left paused: " + Printable(engine.error());
  }
  return Print(
      fmt::format("removed {}; {}\n", Quoted(engine.spec().name()), left));
}

absl::Status WaitForEngines(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const auto connection,
                   Connect(arguments, arguments.timeout.value_or(120)));
  ASSIGN_OR_RETURN(const auto engines,
                   connection->AwaitEngines(arguments.run, arguments.version));
  return PrintEngines(arguments, engines);
}

}  // namespace unstick::cli
