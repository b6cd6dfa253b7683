// What the commands print with --json: one line each, as docs/cli.md lists.
#ifndef UNSTICK_CLIENTS_CLI_JSON_OUTPUT_H_
#define UNSTICK_CLIENTS_CLI_JSON_OUTPUT_H_

#include <span>
#include <string>

#include "unstick/v1/control.pb.h"

namespace unstick::cli {

std::string VersionJson(const v1::Version& version);
std::string VersionsJson(std::span<const v1::Version> versions);
std::string RunJson(const v1::RunSummary& run);
std::string RunsJson(std::span<const v1::RunSummary> runs);
std::string SidecarJson(const v1::Sidecar& sidecar);
std::string EngineJson(const v1::EngineStatus& engine);
std::string EnginesJson(std::span<const v1::EngineStatus> engines);
std::string StatusJson(const v1::GetStatusResponse& status);

// For `round`, whose result is in no run and has no number.
std::string RoundedJson(const v1::Version& version);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_JSON_OUTPUT_H_
