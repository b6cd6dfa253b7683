// SGLang's dialect. The other end of its orders is unstick.engines.sglang.
#include <absl/strings/escaping.h>
#include <re2/re2.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/text.h"
#include "bridge/engines/engine_server.h"
#include "bridge/engines/sglang_pause.h"

namespace unstick {
namespace {

constexpr char kLoader[] = "unstick.engines.sglang.load";
constexpr char kOrderPrefix[] = "unstick:";
// For its scheduler to be done with requests that were aborted.
constexpr double kSettleSeconds = 2;

// The pickle of [(name, torch.Tensor())], which is all that a loader is given.
std::string PickleOfEmptyTensor(const std::string& name) {
  std::string pickle = "\x80\x02]X";  // Protocol 2, a list, and a string.
  for (int shift = 0; shift < 32; shift += 8) {
    pickle += static_cast<char>(name.size() >> shift);
  }
  // A call with no arguments, a pair, an append, and the end.
  return pickle + name + "ctorch\nTensor\n)R\x86" + "a.";
}

// The route can return only numbers, so they are the bytes of a text.
std::string TextOf(const Json& numbers) {
  std::string text;
  for (const Json& number : numbers) {
    if (!number.is_number()) continue;
    text += static_cast<char>(
        static_cast<uint8_t>(std::clamp(number.get<double>(), 0.0, 255.0)));
  }
  return Printable(text);
}

uint32_t CountAt(const Json& info, const std::string& pointer) {
  const Json& count = At(info, pointer);
  return count.is_number_unsigned() ? count.get<uint32_t>() : 1;
}

AdapterSupport SglangAdapters(const Json& info) {
  const Json& rank = At(info, "/max_lora_rank");
  AdapterSupport support = {
      .lacking = "",
      .max_rank = rank.is_number_unsigned() ? rank.get<uint64_t>() : 0,
      .module_flags = "name their modules in --lora-target-modules"};
  if (At(info, "/enable_lora") != true) {
    support.lacking =
        "start it with --enable-lora, --max-lora-rank and "
        "--lora-target-modules";
  } else if (CountAt(info, "/max_device_loras") < 2) {
    support.lacking =
        "the adapter is pinned, so start it with a --max-device-loras of 2 or "
        "more";
  }
  return support;
}

class Sglang final : public EngineServer {
 public:
  Sglang(const Http& http, const v1::EngineSpec& spec)
      : http_(http),
        pause_(http, spec.timeout_seconds()),
        drains_(spec.in_flight() != v1::IN_FLIGHT_KEEP &&
                spec.in_flight() != v1::IN_FLIGHT_ABORT) {}

  absl::Status Identify() {
    absl::StatusOr<Json> info = http_.Get("/server_info");
    if (absl::IsNotFound(info.status())) info = http_.Get("/get_server_info");
    RETURN_IF_ERROR(info.status());
    identity_.release = Printable(TextAt(*info, "/version"));
    if (!IsAtLeast(identity_.release, 1, 0)) {
      return Refused("SGLang {} is too old: upgrade it to 1.0 or later",
                     identity_.release);
    }
    RETURN_IF_ERROR(CheckKey(*info));
    if (CountAt(*info, "/tokenizer_worker_num") > 1) {
      return Refused(
          "each of its tokenizer workers pauses by itself: start it without "
          "--tokenizer-worker-num");
    }
    stages_ = CountAt(*info, "/pp_size");
    replicas_ = CountAt(*info, "/dp_size");
    identity_.ranks = CountAt(*info, "/tp_size") * stages_ * replicas_;
    const std::string drafts = TextAt(*info, "/speculative_algorithm");
    if (!drafts.empty() && drafts != "NGRAM")
      identity_.stale = fmt::format("its draft model ({})", drafts);
    // Only the flag shows, and not what a checkpoint's config says.
    if (std::string flag = TextAt(*info, "/quantization"); !flag.empty())
      identity_.quantization = std::move(flag);
    identity_.adapters = SglangAdapters(*info);
    can_sleep_ = At(*info, "/enable_memory_saver") == true;
    stores_cache_ = !TextAt(*info, "/hicache_storage_backend").empty();
    const Json& loaders = At(*info, "/custom_weight_loader");
    names_loader_ = std::count(loaders.begin(), loaders.end(), kLoader) > 0;
    if (!names_loader_) return absl::OkStatus();

    // A loader that cannot be imported would end the server at its first use.
    const absl::Status asked = Ask("").status();
    if (!IsAnswer(asked, 400)) RETURN_IF_ERROR(asked);
    has_plugin_ = asked.ok();
    return absl::OkStatus();
  }

  const Identity& identity() const override { return identity_; }

  absl::Status Offers(v1::EngineRoute route) const override {
    if (replicas_ > 1 && (route != v1::ENGINE_ROUTE_FOLDER || drains_)) {
      return Refused(
          "with --dp-size above 1 it can only reload a folder, and cannot "
          "drain: give --folder and --in-flight keep or abort, or start a "
          "server for each replica");
    }
    if (route == v1::ENGINE_ROUTE_NCCL && stages_ > 1) {
      return Refused(
          "its pipeline stages would claim the same NCCL ranks: use another "
          "route, or start it without --pp-size");
    }
    if (route == v1::ENGINE_ROUTE_PLUGIN && !names_loader_) {
      return Refused(
          "it lacks the plug-in: install the unstick package in its "
          "environment, and start it with --custom-weight-loader {}",
          kLoader);
    }
    if (route == v1::ENGINE_ROUTE_PLUGIN && !has_plugin_) {
      return Refused(
          "it names the loader but has not loaded the plug-in: install the "
          "unstick package in its environment, and if SGLANG_PLUGINS is set, "
          "add unstick to that");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<EngineReading> Look() override {
    EngineReading reading;
    ASSIGN_OR_RETURN(const Json info, http_.Get("/model_info"));
    reading.label = TextAt(info, "/weight_version");
    ASSIGN_OR_RETURN(reading.paused, SglangIsPaused(http_));
    if (can_sleep_) {
      // The only route that tells which memory is released, in its refusal.
      const absl::Status state = http_.Get("/checkpoint/status").status();
      if (!IsAnswer(state, 503)) RETURN_IF_ERROR(state);
      reading.asleep =
          state.ok() || RE2::PartialMatch(std::string(state.message()),
                                          "already released: .*weights");
    }
    return reading;
  }

  absl::Status Pause(v1::InFlight in_flight) override {
    return pause_.Begin(in_flight);
  }

  const PauseTest* pause_test() const override { return &SglangPauseTest(); }

  absl::Status DropCaches() override {
    // The route's own timeout would also wait for the requests that are held.
    const Clock::time_point deadline = After(kSettleSeconds);
    absl::Status flushed = http_.Post("/flush_cache").status();
    while (IsAnswer(flushed, 400) && Clock::now() < deadline) {
      std::this_thread::sleep_for(Seconds(0.05));
      flushed = http_.Post("/flush_cache").status();
    }
    RETURN_IF_ERROR(flushed);
    if (!stores_cache_) return absl::OkStatus();
    return http_.Post("/hicache/storage-backend/clear").status();
  }

  absl::Status Label(const std::string& label) override {
    return Post("/update_weight_version",
                {{"new_version", label}, {"abort_all_requests", false}});
  }

  absl::Status Resume() override {
    return http_.Post("/continue_generation").status();
  }

  absl::StatusOr<std::vector<std::string>> Order(
      OrderKind kind, const std::string& order) override {
    std::vector<std::string> errors;
    if (kind == OrderKind::kLoad) {
      RETURN_IF_ERROR(Load(order));
      return errors;
    }
    ASSIGN_OR_RETURN(const std::string error, Ask(order));
    if (!error.empty()) errors.push_back(error);
    return errors;
  }

  bool TakesChecks() const override { return true; }

  absl::Status ReloadFrom(const std::string& folder) override {
    // The format that it started with may be "dummy".
    return Post("/update_weights_from_disk", {{"model_path", folder},
                                              {"load_format", "auto"},
                                              {"flush_cache", false}});
  }

  absl::Status LoadAdapter(const std::string& name,
                           const std::string& source) override {
    return Post("/load_lora_adapter",
                {{"lora_name", name}, {"lora_path", source}, {"pinned", true}});
  }

 private:
  absl::Status Post(const std::string& path, const Json& body) const {
    return http_.Post(path, body).status();
  }

  absl::Status CheckKey(const Json& info) const {
    if (At(info, "/admin_api_key").is_null()) {
      return Refused(
          "SGLang {} has its weight routes turned off: start it with "
          "--admin-api-key, and give that key with --api-key-file",
          identity_.release);
    }
    if (absl::IsFailedPrecondition(http_.Get("/checkpoint/status").status())) {
      return Refused(
          "give the key of its --admin-api-key with --api-key-file; if it has "
          "an --api-key too, the two must be the same");
    }
    return absl::OkStatus();
  }

  // A call of the loader waits for all running requests to end. This reaches
  // the plug-in between two batches. Returns the workers' errors.
  absl::StatusOr<std::string> Ask(const std::string& order) const {
    ASSIGN_OR_RETURN(
        const Json answer,
        http_.Post("/get_weights_by_name", {{"name", kOrderPrefix + order}}));
    // With data-parallel attention, each group answers.
    if (!At(answer, "/0").is_array()) return TextOf(answer);
    std::string errors;
    for (const Json& group : answer) errors += TextOf(group);
    return errors;
  }

  absl::Status Load(const std::string& order) const {
    const Json target = {{"selector", "target"}};  // Not a draft model.
    absl::Status status = Post("/begin_weight_update", target);
    if (IsAnswer(status, 400)) {
      // One may have been left open. What became of it no longer matters.
      http_.Post("/end_weight_update").IgnoreError();
      status = Post("/begin_weight_update", target);
    }
    RETURN_IF_ERROR(status);
    Json call = target;
    call["load_format"] = kLoader;
    call["flush_cache"] = false;
    call["serialized_named_tensors"] = std::vector(
        identity_.ranks, absl::Base64Escape(PickleOfEmptyTensor(order)));
    RETURN_IF_ERROR(Post("/update_weights_from_tensor", call));
    // A loader returns nothing, so the plug-in reports its errors here.
    return http_.Post("/end_weight_update").status();
  }

  const Http& http_;
  SglangPause pause_;
  const bool drains_;
  Identity identity_ = {"sglang"};
  uint32_t stages_ = 1;
  uint32_t replicas_ = 1;
  bool can_sleep_ = false;
  bool stores_cache_ = false;
  bool names_loader_ = false;
  bool has_plugin_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<EngineServer>> ConnectToSglang(
    const Http& http, const v1::EngineSpec& spec) {
  auto server = std::make_unique<Sglang>(http, spec);
  RETURN_IF_ERROR(server->Identify());
  return server;
}

}  // namespace unstick
