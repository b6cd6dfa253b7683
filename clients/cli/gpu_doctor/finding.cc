#include "clients/cli/gpu_doctor/finding.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <utility>

#include "base/release.h"
#include "base/text.h"
#include "clients/cli/table.h"

namespace unstick::cli {
namespace {

const char* VerdictWord(Finding::Verdict verdict) {
  return verdict == Finding::Verdict::kOk     ? "ok"
         : verdict == Finding::Verdict::kNote ? "note"
                                              : "FAILED";
}

uint64_t CountFailures(std::span<const Finding> findings) {
  return std::ranges::count(findings, Finding::Verdict::kFailed,
                            &Finding::verdict);
}

}  // namespace

Finding Failed(std::string check, const absl::Status& error, std::string fix) {
  std::string seen = MessageOf(error);
  if (const size_t colon = seen.rfind(": ");
      fix.empty() && colon != std::string::npos) {
    fix = seen.substr(colon + 2);
    seen.resize(colon);
  }
  return {std::move(check), Finding::Verdict::kFailed, std::move(seen),
          std::move(fix)};
}

bool IsReady(std::span<const Finding> findings) {
  return CountFailures(findings) == 0;
}

std::string FindingsText(std::span<const Finding> findings) {
  std::string text;
  std::string gpu;
  for (const Finding& one : findings) {
    if (std::exchange(gpu, one.gpu) != one.gpu) text += '\n';
    const std::string subject =
        one.gpu.empty() ? one.check : one.gpu + " " + one.check;
    text +=
        Wrapped(Printable(one.seen),
                fmt::format("{:<7}{:<21}", VerdictWord(one.verdict), subject));
    if (!one.fix.empty())
      text += Wrapped(Printable(one.fix), fmt::format("{:>26}  ", "fix"));
  }
  return text + (IsReady(findings)
                     ? "\nThis machine is ready.\n"
                     : fmt::format("\nThis machine is not ready: {} failed.\n",
                                   Counted(CountFailures(findings), "check")));
}

std::string FindingsJson(std::span<const Finding> findings) {
  Json checks = Json::array();
  for (const Finding& one : findings) {
    checks.push_back(
        {{"check", one.check},
         {"gpu", OrNull(!one.gpu.empty(), one.gpu)},
         {"verdict", absl::AsciiStrToLower(VerdictWord(one.verdict))},
         {"seen", one.seen},
         {"fix", OrNull(!one.fix.empty(), one.fix)},
         {"figures", one.figures}});
  }
  return Line({{"release", kRelease},
               {"ready", IsReady(findings)},
               {"checks", checks}});
}

}  // namespace unstick::cli
