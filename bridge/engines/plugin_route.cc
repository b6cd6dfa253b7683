// Unstick's code in the engine's workers loads from their sidecars. Orders go
// over HTTP, but only the reports that come back through the sidecars count.
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "bridge/engines/adapter.h"
#include "bridge/engines/adapter_base.h"
#include "bridge/engines/reports.h"
#include "bridge/engines/route.h"

namespace unstick {
namespace {

// An answer may speak for only some ranks, as with data parallelism.
constexpr double kLateReportSeconds = 2;

class PluginRoute final : public EngineRoute {
 public:
  explicit PluginRoute(const RouteContext& context)
      : context_(context), adapter_(context) {}

  absl::Status Prepare(const Update& update) override {
    const bool is_adapter = IsAdapter(*update.shipment);
    if (is_adapter) RETURN_IF_ERROR(adapter_.CheckFree());
    if (matched_ == update.shipment) return absl::OkStatus();
    matched_ = nullptr;
    match_id_ = RandomId();
    ASSIGN_OR_RETURN(const Reports reports,
                     Ask(OrderKind::kMatch, OrderFor("match", update)));
    if (is_adapter) {
      RETURN_IF_ERROR(
          JudgeAdapterMatch(reports, context_.server.identity().adapters));
      ASSIGN_OR_RETURN(uncompared_,
                       JudgeBase(reports, update.shipment->definition->files,
                                 context_.spec));
    } else {
      RETURN_IF_ERROR(JudgeMatch(reports, context_.spec));
    }
    matched_ = update.shipment;
    return absl::OkStatus();
  }

  absl::StatusOr<Proof> Load(const Update& update) override {
    loaded_adapter_ = IsAdapter(*update.shipment);
    ASSIGN_OR_RETURN(
        const Reports reports,
        Ask(loaded_adapter_ ? OrderKind::kLoadAdapter : OrderKind::kLoad,
            OrderFor("load", update)));
    loaded_ = update.version.number();
    ASSIGN_OR_RETURN(Proof proof, JudgeLoad(reports, update, context_.spec));
    if (!loaded_adapter_) return proof;
    RETURN_IF_ERROR(NameAdapter());
    proof.received.insert(proof.received.end(), uncompared_.begin(),
                          uncompared_.end());
    return proof;
  }

  absl::Status Check(Depth depth) override {
    if (loaded_adapter_) RETURN_IF_ERROR(adapter_.CheckListed());
    if (!context_.server.TakesChecks()) return absl::OkStatus();
    const Json order =
        OrderFor(depth == Depth::kFull ? "verify" : "check", loaded_);
    ASSIGN_OR_RETURN(const Reports reports, Ask(OrderKind::kCheck, order));
    return JudgeCheck(reports, loaded_);
  }

 private:
  // Only after a load, so that the name never stands for less than a version.
  // The workers then load it anew, and later versions take its place.
  absl::Status NameAdapter() {
    absl::Status listed = adapter_.CheckListed();
    if (!absl::IsDataLoss(listed)) return listed;
    RETURN_IF_ERROR(
        context_.server.LoadAdapter(context_.spec.run(), adapter_.source()));
    return Check(Depth::kFull);
  }

  // Elsewhere, the workers look for the sidecar of their own host.
  std::string SidecarAddress() const {
    if (!context_.spec.sidecar().empty()) return context_.spec.sidecar();
    return context_.http.url().address.IsLoopback() ? context_.setting.address
                                                    : "";
  }

  Json OrderFor(const char* action, uint64_t version) const {
    return {{"action", action},
            {"request", RandomId()},
            {"address", SidecarAddress()},
            {"run", context_.spec.run()},
            {"name", context_.spec.name()},
            {"world_size", context_.server.identity().ranks},
            {"version", version},
            {"timeout", context_.spec.timeout_seconds()},
            {"names", Json::object()}};
  }

  Json OrderFor(const char* action, const Update& update) const {
    Json order = OrderFor(action, update.version.number());
    // Orders with the same `match` have the same tensors and names.
    order["match"] = match_id_;
    if (IsAdapter(*update.shipment)) order["adapter"] = adapter_.source();
    if (!context_.spec.skip().empty())
      order["skipped"] = update.shipment->names.skipped;
    for (const auto& [name, mapped] : update.shipment->names.changes) {
      order["names"][name] = mapped ? Json(*mapped) : Json();
    }
    return order;
  }

  absl::StatusOr<Reports> Ask(OrderKind kind, const Json& order) {
    const absl::StatusOr<std::vector<std::string>> errors =
        context_.server.Order(
            kind, order.dump(-1, ' ', true, Json::error_handler_t::replace));
    const bool clean = errors.ok() && errors->empty();
    const double patience =
        kind == OrderKind::kLoad || kind == OrderKind::kLoadAdapter
            ? context_.spec.timeout_seconds()
            : kLateReportSeconds;
    const Clock::time_point start = Clock::now();
    absl::StatusOr<Reports> reports;
    Poll(After(clean ? patience : 0), [&] {
      reports = ReportsFor(TextAt(order, "/request"),
                           context_.server.identity().ranks,
                           context_.setting.coordinator.subscribers().Named(
                               context_.spec.run(), context_.spec.name()));
      return reports.ok() || context_.cancelled() ||
             (SecondsSince(start) > kLateReportSeconds && !AnyRankIsThere());
    });
    RETURN_IF_ERROR(errors.status());
    if (reports.ok()) return reports;
    return Unavailable(
        "{}: {}", MessageOf(reports.status()),
        clean ? "see the engine's log, and that its workers reach a sidecar "
                "of this coordinator (--sidecar)"
              : Printable(errors->front()));
  }

  bool AnyRankIsThere() const {
    const auto rows = context_.setting.coordinator.subscribers().Named(
        context_.spec.run(), context_.spec.name());
    return std::any_of(rows.begin(), rows.end(),
                       [](const auto& row) { return row.second.connected(); });
  }

  const RouteContext context_;
  const AdapterName adapter_;
  std::shared_ptr<const Shipment> matched_;
  std::string match_id_;
  std::vector<std::string> uncompared_;  // Of an adapter's base.
  uint64_t loaded_ = 0;
  bool loaded_adapter_ = false;
};

}  // namespace

std::unique_ptr<EngineRoute> MakePluginRoute(const RouteContext& context) {
  return std::make_unique<PluginRoute>(context);
}

}  // namespace unstick
