// One line of `unstick doctor --gpu`, and how the report is printed.
#ifndef UNSTICK_CLIENTS_CLI_GPU_DOCTOR_FINDING_H_
#define UNSTICK_CLIENTS_CLI_GPU_DOCTOR_FINDING_H_

#include <cstdint>
#include <span>
#include <string>

#include "base/status.h"
#include "clients/cli/json.h"

namespace unstick::cli {

struct Finding {
  // A note does not keep the machine from being ready.
  enum class Verdict : uint8_t { kOk, kNote, kFailed };

  std::string check;
  Verdict verdict = Verdict::kOk;
  std::string seen = {};
  std::string fix = {};
  Json figures = Json::object();
  std::string gpu = {};  // "cuda:0". Empty if it is about the machine.
};

// Without a `fix`, the error ends in its own, after a colon.
Finding Failed(std::string check, const absl::Status& error,
               std::string fix = "");

bool IsReady(std::span<const Finding> findings);
std::string FindingsText(std::span<const Finding> findings);
std::string FindingsJson(std::span<const Finding> findings);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_GPU_DOCTOR_FINDING_H_
