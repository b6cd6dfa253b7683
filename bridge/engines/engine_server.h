// What a driver asks of an inference server, whatever its dialect of HTTP. One
// object stands for one life of the server, and one thread uses it.
#ifndef UNSTICK_BRIDGE_ENGINES_ENGINE_SERVER_H_
#define UNSTICK_BRIDGE_ENGINES_ENGINE_SERVER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bridge/engines/http.h"
#include "unstick/v1/engines.pb.h"

namespace unstick {

// How far a server goes with LoRA adapters.
struct AdapterSupport {
  // What to change, unless it can serve one.
  std::string lacking = "it is neither vLLM nor SGLang";
  uint64_t max_rank = 0;   // 0 if unknown.
  std::string dtype = {};  // That it holds them in. Empty if unknown.
  bool replaces = false;   // A load takes the place of one with the same name.
  bool scales_like_peft = false;  // Also where that is not one alpha / r.
  bool limits_modules = false;    // It was told to adapt only some.
  std::string module_flags = {};  // How to have it adapt more.
};

struct Identity {
  std::string kind;  // As in EngineStatus.
  std::string release = {};
  uint32_t ranks = 0;      // Over all kinds of parallelism. 0 if unknown.
  std::string stale = {};  // As in EngineStatus.
  bool reloads_by_layer = false;  // As far as is known.
  AdapterSupport adapters = {};
  // Its method of quantization, or "" for none. Absent if it does not say.
  std::optional<std::string> quantization = {};
  // Whether it is sure to have been started from a block-fp8 checkpoint.
  bool has_fp8_checkpoint = false;
};

struct EngineReading {
  bool asleep = false;                    // Its weights are out of reach.
  bool paused = false;                    // False too if it does not say.
  std::optional<std::string> label = {};  // Nothing, if it keeps none.
  bool keeps_weights = false;  // Asleep, and certain to wake with them.
};

enum class OrderKind : uint8_t { kMatch, kLoad, kLoadAdapter, kCheck };

class EngineServer {
 public:
  virtual ~EngineServer() = default;

  virtual const Identity& identity() const = 0;
  // If not, the error says what to change, such as a flag to start it with.
  virtual absl::Status Offers(v1::EngineRoute route) const = 0;

  // Called every second, so it must not disturb the server.
  virtual absl::StatusOr<EngineReading> Look() = 0;

  // Returns once no request is being computed. It may be paused already.
  // After a failure it may be paused or not, now or later.
  virtual absl::Status Pause(v1::InFlight in_flight) = 0;
  // Null if it cannot be paused.
  virtual const PauseTest* pause_test() const { return nullptr; }
  // These three follow a load, in this order.
  virtual absl::Status DropCaches() = 0;
  virtual absl::Status Label(const std::string& label) = 0;
  virtual absl::Status Resume() = 0;

  // For the plug-in route: hands an order to each worker, and returns when all
  // have carried it out, with the errors that they returned, if they can. Only
  // a load finds the server paused for certain. Others leave it as it was.
  virtual absl::StatusOr<std::vector<std::string>> Order(
      OrderKind kind, const std::string& order) = 0;
  // False if a check would disturb the requests that it is serving.
  virtual bool TakesChecks() const = 0;

  // For the folder route. It is paused, and must stay so.
  virtual absl::Status ReloadFrom(const std::string& folder) = 0;

  // Has it serve an adapter under `name`, from a folder or from the plug-in. It
  // is paused, and must stay so.
  virtual absl::Status LoadAdapter(const std::string& name,
                                   const std::string& source) = 0;
};

// Finds out which server answers. `http` must outlive the result.
absl::StatusOr<std::unique_ptr<EngineServer>> DetectServer(
    const Http& http, const v1::EngineSpec& spec);

absl::StatusOr<std::unique_ptr<EngineServer>> ConnectToVllm(const Http& http);
absl::StatusOr<std::unique_ptr<EngineServer>> ConnectToSglang(
    const Http& http, const v1::EngineSpec& spec);

// Whether a release such as "0.35.0rc1" is `major`.`minor` or later.
bool IsAtLeast(const std::string& release, int major, int minor);

}  // namespace unstick

#endif  // UNSTICK_BRIDGE_ENGINES_ENGINE_SERVER_H_
