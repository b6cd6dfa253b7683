// vLLM's dialect: the routes of its development mode.
#include <absl/strings/strip.h>
#include <re2/re2.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "bridge/engines/engine_server.h"

namespace unstick {
namespace {

constexpr char kUnreadable[] =
    "its settings cannot be read, which happens without pip in its environment";

// For routes that older releases lack.
absl::Status UnlessAbsent(const absl::Status& status) {
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

const char* ModeOf(v1::InFlight in_flight) {
  if (in_flight == v1::IN_FLIGHT_KEEP) return "keep";
  return in_flight == v1::IN_FLIGHT_ABORT ? "abort" : "wait";
}

// Nothing, if the server publishes no such gauge.
std::optional<bool> SleepGauge(const std::string& metrics, const char* state) {
  char digit = 0;
  if (!RE2::PartialMatch(
          metrics,
          fmt::format(R"(\nvllm:engine_sleep_state\{{.*"{}".*\}} (\d))", state),
          &digit)) {
    return std::nullopt;
  }
  return digit != '0';
}

bool AllHaveOurMethod(const Json& listings) {
  return listings.is_array() && !listings.empty() &&
         std::all_of(listings.begin(), listings.end(), [](const Json& names) {
           return std::count(names.begin(), names.end(), "unstick") > 0;
         });
}

AdapterSupport VllmAdapters(const Json& info, const std::string& release) {
  const Json& lora = At(info, "/vllm_config/lora_config");
  const Json& rank = At(lora, "/max_lora_rank");
  const bool loads =
      !lora.is_null() &&
      At(info, "/vllm_env/VLLM_ALLOW_RUNTIME_LORA_UPDATING") == true;
  return {.lacking =
              loads ? ""
                    : "start it with --enable-lora, and with "
                      "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment",
          .max_rank = rank.is_number_unsigned() ? rank.get<uint64_t>() : 0,
          .dtype = std::string(
              absl::StripPrefix(TextAt(lora, "/lora_dtype"), "torch.")),
          .replaces = true,
          .scales_like_peft = IsAtLeast(release, 0, 35),
          .limits_modules = !At(lora, "/target_modules").is_null(),
          .module_flags =
              "see --lora-target-modules, --enable-lora-embedding-modules and "
              "--enable-tower-connector-lora"};
}

class Vllm final : public EngineServer {
 public:
  explicit Vllm(const Http& http) : http_(http) {}

  absl::Status Identify() {
    ASSIGN_OR_RETURN(const Json version, http_.Get("/version"));
    identity_.release = Printable(TextAt(version, "/version"));
    const absl::StatusOr<Json> info =
        http_.Get("/server_info?config_format=json");
    const absl::Status pauses = http_.Get("/is_paused").status();
    if (absl::IsNotFound(info.status())) {
      return Refused(
          "vLLM {} has its weight routes turned off: start it with "
          "VLLM_SERVER_DEV_MODE=1 in its environment",
          identity_.release);
    }
    if (absl::IsNotFound(pauses)) {
      return Refused("vLLM {} cannot pause for an update: upgrade it",
                     identity_.release);
    }
    // It lists its packages there too, and fails if it cannot.
    if (!absl::IsInternal(info.status())) RETURN_IF_ERROR(info.status());
    config_problem_ = info.status();
    const Json config = info.ok() ? At(*info, "/vllm_config") : Json();
    backend_ = TextAt(config, "/weight_transfer_config/backend");
    balanced_outside_ =
        At(config, "/parallel_config/data_parallel_external_lb") == true ||
        At(config, "/parallel_config/data_parallel_hybrid_lb") == true;
    if (At(config, "/parallel_config/enable_eplb") == true) {
      return Refused(
          "after it has moved its experts, it would load weights into their "
          "first places: start it without --enable-eplb");
    }
    const std::string mode =
        info.ok() ? TextAt(*info, "/vllm_env/VLLM_RELOAD_MODE") : "";
    identity_.reloads_by_layer =
        mode == "layerwise" || (mode == "auto" && !ChoosesDirectReload(config));
    identity_.adapters = info.ok() ? VllmAdapters(*info, identity_.release)
                                   : AdapterSupport{kUnreadable};
    if (At(config, "/model_config").contains("quantization")) {
      identity_.quantization = TextAt(config, "/model_config/quantization");
      // Earlier releases also quantize for themselves under that name.
      identity_.has_fp8_checkpoint = identity_.quantization == "fp8" &&
                                     IsAtLeast(identity_.release, 0, 36);
    }
    const std::string drafts = TextAt(config, "/speculative_config/method");
    if (!drafts.empty() && !drafts.starts_with("ngram") && drafts != "suffix") {
      identity_.stale = fmt::format("its draft model ({})", drafts);
    }

    // Unlike a call of a method that is not there, this cannot raise. Once a
    // worker has raised, its answers can stay one call behind.
    ASSIGN_OR_RETURN(const Json listings, CallWorkers({{"method", "__dir__"}}));
    has_plugin_ = AllHaveOurMethod(listings);
    if (!has_plugin_ && At(config, "/model_config/enable_sleep_mode") == true) {
      ASSIGN_OR_RETURN(const std::string metrics, Metrics());
      if (!SleepGauge(metrics, "awake").has_value()) {
        return Refused(
            "it can sleep, but does not say when it does: start it without "
            "--disable-log-stats, or install the unstick package beside it");
      }
    }
    identity_.ranks = listings.size();
    const absl::StatusOr<Json> world = http_.Get("/get_world_size");
    RETURN_IF_ERROR(UnlessAbsent(world.status()));
    if (world.ok() && At(*world, "/world_size").is_number_unsigned()) {
      identity_.ranks = At(*world, "/world_size");
    }
    return absl::OkStatus();
  }

  const Identity& identity() const override { return identity_; }

  absl::Status Offers(v1::EngineRoute route) const override {
    if (route != v1::ENGINE_ROUTE_FOLDER && balanced_outside_) {
      return Refused(
          "with an external or hybrid balancer it reaches only some of its "
          "data-parallel ranks: use vLLM's own balancer, or --folder");
    }
    if (route == v1::ENGINE_ROUTE_PLUGIN && !has_plugin_) {
      return Refused(
          "its workers lack the plug-in: install the unstick package in its "
          "environment, and if VLLM_PLUGINS is set, add unstick to that");
    }
    if (!has_plugin_ && !config_problem_.ok()) {
      return Refused("{}: {}", kUnreadable, MessageOf(config_problem_));
    }
    if (route == v1::ENGINE_ROUTE_NCCL && backend_ != "nccl") {
      return Refused(
          "it takes no weights over NCCL: start it with "
          R"(--weight-transfer-config '{{"backend":"nccl"}}')");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<EngineReading> Look() override {
    ASSIGN_OR_RETURN(EngineReading reading, LookForSleep());
    const absl::StatusOr<Json> info = http_.Get("/weight_info");
    RETURN_IF_ERROR(UnlessAbsent(info.status()));
    if (info.ok()) reading.label = TextAt(*info, "/weight_version");
    return reading;
  }

  absl::Status Pause(v1::InFlight in_flight) override {
    // Pausing would hide a sleep that has begun since the last look.
    ASSIGN_OR_RETURN(const EngineReading reading, LookForSleep());
    if (reading.asleep) return Unavailable("it has gone to sleep");
    const std::string mode = ModeOf(in_flight);
    if (!HasLevelZero()) {
      return Post(fmt::format("/pause?mode={}&wait_for_inflight_requests={}",
                              mode, mode != "abort"));
    }
    // /pause would turn new requests away while it drains. This queues them.
    if (mode != "keep") RETURN_IF_ERROR(Post("/sleep?level=0&mode=" + mode));
    return Post("/pause?mode=keep&clear_cache=true");
  }

  const PauseTest* pause_test() const override {
    static constexpr PauseTest kTest = {
        "/is_paused",
        [](const absl::StatusOr<Json>& answer) -> absl::StatusOr<bool> {
          RETURN_IF_ERROR(answer.status());
          return At(*answer, "/is_paused") == true;
        }};
    return &kTest;
  }

  absl::Status DropCaches() override {
    RETURN_IF_ERROR(Post(
        "/reset_prefix_cache?reset_running_requests=true&reset_external=true"));
    return UnlessAbsent(Post("/reset_encoder_cache"));
  }

  absl::Status Label(const std::string& label) override {
    return UnlessAbsent(
        http_.Post("/update_weight_version", {{"new_version", label}})
            .status());
  }

  // Unlike /resume, the first leaves a server paused whose memory is asleep.
  absl::Status Resume() override {
    return Post(HasLevelZero() ? "/wake_up?tags=scheduling" : "/resume");
  }

  absl::StatusOr<std::vector<std::string>> Order(
      OrderKind kind, const std::string& order) override {
    std::vector<std::string> errors;
    if (kind == OrderKind::kLoad && backend_ == "unstick") {
      RETURN_IF_ERROR(LoadThroughBackend(order));
      return errors;
    }
    ASSIGN_OR_RETURN(const Json results, OrderWorkers(order));
    for (const Json& result : results) {
      const std::string error = TextAt(result, "/error");
      if (!error.empty()) errors.push_back(error);
    }
    return errors;
  }

  bool TakesChecks() const override { return true; }

  absl::Status ReloadFrom(const std::string& folder) override {
    return CallWorkers({{"method", "reload_weights"},
                        {"kwargs", {{"weights_path", folder}}}})
        .status();
  }

  absl::Status LoadAdapter(const std::string& name,
                           const std::string& source) override {
    return http_
        .Post("/v1/load_lora_adapter", {{"lora_name", name},
                                        {"lora_path", source},
                                        {"load_inplace", true}})
        .status();
  }

 private:
  bool ChoosesDirectReload(const Json& config) const {
    const auto is_set = [&](const char* pointer) {
      return At(config, pointer).is_number() && At(config, pointer) > 0;
    };
    return (IsAtLeast(identity_.release, 0, 36) || !backend_.empty()) &&
           At(config, "/lora_config").is_null() &&
           !is_set("/offload_config/uva/cpu_offload_gb") &&
           !is_set("/offload_config/prefetch/offload_group_size");
  }

  // In releases from before it, level 0 would put the weights away.
  bool HasLevelZero() const { return IsAtLeast(identity_.release, 0, 35); }

  absl::StatusOr<std::string> Metrics() const {
    const absl::StatusOr<Json> metrics = http_.Get("/metrics");
    RETURN_IF_ERROR(UnlessAbsent(metrics.status()));
    return metrics.ok() ? TextAt(*metrics, "") : "";
  }

  absl::StatusOr<EngineReading> LookForSleep() const {
    // It says yes to any pause too.
    ASSIGN_OR_RETURN(const Json sleeping, http_.Get("/is_sleeping"));
    EngineReading reading = {.paused = At(sleeping, "/is_sleeping") == true};
    if (!reading.paused) return reading;
    // Unlike the gauge, the workers know when the weights alone have woken.
    if (has_plugin_) {
      ASSIGN_OR_RETURN(const Json states,
                       OrderWorkers(R"({"action":"state"})"));
      reading.asleep = At(states, "/0/asleep") == true;
      reading.keeps_weights = At(states, "/0/holds") == true;
      return reading;
    }
    ASSIGN_OR_RETURN(const std::string metrics, Metrics());
    reading.keeps_weights = SleepGauge(metrics, "weights_offloaded") == true;
    reading.asleep =
        reading.keeps_weights || SleepGauge(metrics, "discard_all") == true;
    return reading;
  }

  absl::StatusOr<Json> OrderWorkers(const std::string& order) const {
    return CallWorkers({{"method", "unstick"}, {"args", Json::array({order})}});
  }

  absl::Status Post(const std::string& path) const {
    return http_.Post(path).status();
  }

  absl::StatusOr<Json> CallWorkers(const Json& call) const {
    ASSIGN_OR_RETURN(const Json answer, http_.Post("/collective_rpc", call));
    return At(answer, "/results");
  }

  absl::Status LoadThroughBackend(const std::string& order) const {
    RETURN_IF_ERROR(http_
                        .Post("/init_weight_transfer_engine",
                              {{"init_info", Json::object()}})
                        .status());
    absl::Status status = Post("/start_weight_update");
    if (status.ok()) {
      status =
          http_.Post("/update_weights", {{"update_info", {{"order", order}}}})
              .status();
    }
    // Also after a failure: an update that is left open refuses the next.
    if (!absl::IsDeadlineExceeded(status)) {
      status.Update(Post("/finish_weight_update"));
    }
    return status;
  }

  const Http& http_;
  Identity identity_ = {"vllm"};
  absl::Status config_problem_;
  std::string backend_;
  bool has_plugin_ = false;
  bool balanced_outside_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<EngineServer>> ConnectToVllm(const Http& http) {
  auto server = std::make_unique<Vllm>(http);
  RETURN_IF_ERROR(server->Identify());
  return server;
}

}  // namespace unstick
