#include "bridge/engines/reports.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "proto/sync_words.h"

namespace unstick {
namespace {

constexpr char kWrongWeightsMark[] = "unstick/wrong-weights";

std::string ListOf(const std::set<std::string>& names) {
  std::vector<std::string> quoted;
  quoted.reserve(names.size());
  for (const std::string& name : names) quoted.push_back(Quoted(name));
  return JoinSome(quoted);
}

absl::Status FirstError(const Reports& reports, absl::StatusCode code) {
  for (const auto& [rank, report] : reports) {
    if (report.error().empty()) continue;
    return {code, fmt::format("rank {}: {}", rank, Printable(report.error()))};
  }
  return absl::OkStatus();
}

// Under pipeline or expert parallelism each rank leaves many to the others.
std::set<std::string> LeftByAll(const Reports& reports) {
  std::map<std::string, std::set<uint32_t>> left_by;
  std::set<std::string> unmatched;
  for (const auto& [rank, report] : reports) {
    for (const std::string& name : report.unmatched()) {
      left_by[name].insert(rank);
      if (left_by[name].size() == reports.size()) unmatched.insert(name);
    }
  }
  return unmatched;
}

uint64_t CountSent(const Update& update) {
  const auto is_sent = [&](const std::string& name) {
    return update.shipment->names.Sent(name).has_value();
  };
  const std::vector<Tensor>& tensors =
      update.shipment->model.manifest().tensors();
  return std::count_if(tensors.begin(), tensors.end(), [&](const Tensor& one) {
    return is_sent(one.name) ||
           std::any_of(one.aliases.begin(), one.aliases.end(), is_sent);
  });
}

}  // namespace

absl::StatusOr<Reports> ReportsFor(const std::string& request, uint32_t ranks,
                                   std::span<const Subscribers::Entry> rows) {
  Reports reports;
  for (const auto& [run, row] : rows) {
    if (row.report().request() != request) continue;
    ranks = std::max(ranks, row.world_size());
    reports[row.rank()] = row.report();
  }
  std::vector<std::string> silent;
  for (uint32_t rank = 0; rank < std::max(ranks, 1U); ++rank) {
    if (!reports.contains(rank)) silent.push_back(std::to_string(rank));
  }
  if (silent.empty()) return reports;
  return Unavailable("no report came from rank {}", JoinSome(silent));
}

absl::Status JudgeMatch(const Reports& reports, const v1::EngineSpec& spec) {
  const std::set<std::string> unmatched = LeftByAll(reports);
  std::set<std::string> unfilled;
  for (const auto& [rank, report] : reports) {
    unfilled.insert(report.unfilled().begin(), report.unfilled().end());
  }
  EraseSkipped(spec, unfilled);
  if (unmatched.empty() && unfilled.empty()) {
    return FirstError(reports, absl::StatusCode::kFailedPrecondition);
  }
  std::vector<std::string> problems;
  if (!unmatched.empty()) {
    problems.push_back("the engine has no place for " + ListOf(unmatched));
  }
  if (!unfilled.empty()) {
    problems.push_back("no tensor fills its " + ListOf(unfilled));
  }
  return Refused("the names do not match: {}; see --rename and --skip",
                 JoinSome(problems, "; "));
}

absl::Status JudgeAdapterMatch(const Reports& reports,
                               const AdapterSupport& support) {
  RETURN_IF_ERROR(FirstError(reports, absl::StatusCode::kFailedPrecondition));
  const std::set<std::string> unmatched = LeftByAll(reports);
  if (unmatched.empty()) return absl::OkStatus();
  return Refused("it would ignore the adapter's {}: {}", ListOf(unmatched),
                 support.module_flags);
}

absl::Status JudgeHolding(const Reports& reports, uint64_t version) {
  for (const auto& [rank, report] : reports) {
    if (report.version() == version) continue;
    if (!report.error().empty()) {
      const absl::Status failure =
          WrongBits("rank {}: {}", rank, Printable(report.error()));
      return report.wrong_weights() ? AsWrongWeights(failure) : failure;
    }
    return WrongBits("rank {} does not hold version {}", rank, version);
  }
  return FirstError(reports, absl::StatusCode::kUnavailable);
}

absl::Status JudgeCheck(const Reports& reports, uint64_t version) {
  for (const auto& [rank, report] : reports) {
    // A sleep discards weights, and is no fault.
    if (report.version() != version && !report.error().empty() &&
        report.error() != "the engine is asleep") {
      return AsWrongWeights(JudgeHolding({{rank, report}}, version));
    }
  }
  return JudgeHolding(reports, version);
}

absl::Status AsWrongWeights(const absl::Status& status) {
  if (!absl::IsDataLoss(status)) return status;
  std::string message = MessageOf(status);
  if (message.find(kWrongWeights) == std::string::npos)
    message.insert(0, kWrongWeights);
  absl::Status marked = WrongBits("{}", message);
  marked.SetPayload(kWrongWeightsMark, {});
  return marked;
}

bool IsWrongWeights(const absl::Status& status) {
  return status.GetPayload(kWrongWeightsMark).has_value();
}

absl::StatusOr<Proof> JudgeLoad(const Reports& reports, const Update& update,
                                const v1::EngineSpec& spec) {
  RETURN_IF_ERROR(JudgeHolding(reports, update.version.number()));
  RETURN_IF_ERROR(JudgeMatch(reports, spec));
  std::set<std::string> received;
  uint64_t read_back = 0;
  for (const auto& [rank, report] : reports) {
    received.insert(report.received().begin(), report.received().end());
    read_back += report.read_back();
  }
  const uint64_t sent = CountSent(update);
  if (received.size() > sent || read_back < sent - received.size()) {
    return WrongBits("its ranks account for {} of {}",
                     read_back + received.size(), Counted(sent, "tensor"));
  }
  return Proof{sent - received.size(), {received.begin(), received.end()}};
}

}  // namespace unstick
