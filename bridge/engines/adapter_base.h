// Compares the model beneath an engine's adapter with the trainer's. It does no
// I/O. The other end is unstick.engines.base.
#ifndef UNSTICK_BRIDGE_ENGINES_ADAPTER_BASE_H_
#define UNSTICK_BRIDGE_ENGINES_ADAPTER_BASE_H_

#include <string>
#include <vector>

#include "bridge/engines/reports.h"

namespace unstick {

// Takes the answers to a match. Refuses a base that differs, and returns what
// could not be compared.
absl::StatusOr<std::vector<std::string>> JudgeBase(const Reports& reports,
                                                   const ModelFiles& files,
                                                   const v1::EngineSpec& spec);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_ADAPTER_BASE_H_
