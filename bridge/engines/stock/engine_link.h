// The coordinator's end of an engine's link. One thread at a time uses it.
#ifndef UNSTICK_BRIDGE_ENGINES_STOCK_ENGINE_LINK_H_
#define UNSTICK_BRIDGE_ENGINES_STOCK_ENGINE_LINK_H_

#include <memory>

#include "base/file.h"
#include "base/process.h"
#include "base/wait.h"
#include "unstick/v1/engine_link.pb.h"

namespace unstick {

// Its process ends with it.
class EngineLink {
 public:
  static absl::StatusOr<std::unique_ptr<EngineLink>> Spawn();
  ~EngineLink() { EndProcess(); }

  // After an error the link is of no further use.
  absl::StatusOr<v1::EngineLinkReport> Ask(const v1::EngineLinkCommand& command,
                                           double timeout,
                                           const Cancelled& cancelled);

  bool HasEnded() { return process_->Outcome().has_value(); }

 private:
  EngineLink() = default;
  void EndProcess();
  absl::Status Gone();

  Descriptor socket_;
  std::unique_ptr<Process> process_;
};

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_STOCK_ENGINE_LINK_H_
