// What the commands print for people.
#ifndef UNSTICK_CLIENTS_CLI_TEXT_OUTPUT_H_
#define UNSTICK_CLIENTS_CLI_TEXT_OUTPUT_H_

#include <functional>
#include <string>
#include <vector>

#include "unstick/v1/control.pb.h"

namespace unstick::cli {

// "step 7, stochastic, seed 0: 272 tensors, 256.6 MiB, digest ..."
std::string DescribeWeights(const v1::Version& version);

// "version 3 of run 'a' (...)", with the above in the brackets.
std::string DescribeVersion(const v1::Version& version);

// Columns have fixed widths, so that a watch can add rows.
std::string VersionsHeading();
std::string VersionRow(const v1::Version& version);

// "vllm 0.35.0, 2 ranks"
std::string DescribeServer(const v1::EngineStatus& engine);
std::string EngineTable(const std::vector<v1::EngineStatus>& engines);

std::string RunTable(const std::vector<v1::RunSummary>& runs);

std::string SidecarLine(const v1::Sidecar& sidecar);
// `more` gives the lines that follow a run's publishers.
std::string StatusText(
    const v1::GetStatusResponse& status,
    const std::function<std::string(const v1::RunStatus&)>& more);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_TEXT_OUTPUT_H_
