#include <absl/strings/ascii.h>
#include <fmt/core.h>

#include <functional>

#include "base/text.h"
#include "clients/cli/stats_output.h"
#include "clients/cli/sticking_text.h"
#include "clients/cli/table.h"
#include "figures/named.h"
#include "model/definition.h"

namespace unstick::cli {
namespace {

using History = std::span<const v1::VersionStats>;

// "version 3" or "versions 1 to 4, 7", or nothing if none has the property.
std::string Which(History versions,
                  const std::function<bool(const v1::VersionStats&)>& has) {
  std::vector<std::string> spans;
  size_t count = 0;
  for (size_t i = 0; i < versions.size(); ++i) {
    if (!has(versions[i])) continue;
    const size_t first = i;
    while (i + 1 < versions.size() && has(versions[i + 1])) ++i;
    count += i - first + 1;
    spans.push_back(std::to_string(versions[first].version().number()));
    if (i == first) continue;
    spans.back() += fmt::format(" to {}", versions[i].version().number());
  }
  if (count == 0) return "";
  return (count == 1 ? "version " : "versions ") + JoinSome(spans);
}

std::string GapText(History versions) {
  std::string text;
  for (const std::string& gap : Gaps(versions)) {
    text += "\n" + Wrapped(gap + ".", "Note: ");
  }
  return text;
}

std::string Number(const Figure& figure) {
  if (!figure.value) return "-";
  return figure.whole ? fmt::format("{:.0f}", *figure.value)
                      : fmt::format("{:.4g}", *figure.value);
}

std::string NumberIf(bool present, double value) {
  return present ? fmt::format("{:.4g}", value) : "-";
}

std::string LagOf(const v1::Mismatch& mismatch) {
  return mismatch.has_lag() ? std::to_string(mismatch.lag()) : "unknown";
}

Row RowFor(const v1::VersionStats& stats) {
  return {std::to_string(stats.version().number()),
          std::to_string(stats.version().step())};
}

std::string Title(const v1::VersionStats& stats) {
  const v1::Sticking& model = stats.model();
  if (model.weights() == 0) {
    return "No tensor is rounded or is bf16, so there are no sticking figures.";
  }
  if (stats.base_version() == 0) {
    return fmt::format("Of {} weights:", Grouped(model.weights()));
  }
  const std::string sample =
      model.sampled() == model.weights()
          ? "all"
          : fmt::format("a sample of {} of", Grouped(model.sampled()));
  return fmt::format("Sticking since version {}, from {} {} weights:",
                     stats.base_version(), sample, Grouped(model.weights()));
}

std::string PartTable(const v1::VersionStats& stats, v1::Detail detail) {
  if (PartsOf(stats, detail).empty()) return "";
  std::vector<Row> rows = {
      WithStickingHeadings({PartHeading(detail), "WEIGHTS"})};
  for (const v1::Part& part : PartsOf(stats, detail)) {
    rows.push_back(WithStickingCells(
        {Printable(part.name()), Grouped(part.sticking().weights())},
        part.sticking()));
  }
  return "\n" + Table(rows, "lr") + kStickingLegend;
}

std::string StageText(History versions) {
  std::vector<Row> rows = {{"VERSION", "STEP"}};
  for (const Figure& stage : FiguresOf(v1::Stages())) {
    rows[0].push_back(absl::AsciiStrToUpper(stage.name));
  }
  const std::string sides = std::string(rows[0].size(), 'r') + 'l';
  rows[0].emplace_back();  // It takes no room unless somebody was waited for.
  for (const v1::VersionStats& stats : versions) {
    Row& row = rows.emplace_back(RowFor(stats));
    for (const Figure& stage : FiguresOf(stats.stages())) {
      row.push_back(stage.value ? fmt::format("{:.1f}", 1000 * *stage.value)
                                : "-");
    }
    row.push_back(Printable(stats.stages().waited_for()));
    if (!row.back().empty()) rows[0].back() = "FOR";
  }
  return "\nMilliseconds in each stage, for the slowest rank or subscriber:\n" +
         Table(rows, sides);
}

constexpr char kMismatchTitle[] =
    "\nMismatch of the trainer's and the engine's probabilities:\n";
constexpr char kNoMismatch[] =
    "\nNo log-probabilities were reported, so the mismatch is not known.\n";

// A column for each lag.
std::string MismatchText(const v1::VersionStats& stats) {
  if (stats.mismatch().empty()) return kNoMismatch;
  std::vector<Row> rows;
  for (const Figure& figure : FiguresOf(v1::Mismatch())) {
    rows.push_back({figure.name});
  }
  std::vector<Row> sums = {{"LAG", "TOKENS", "SEQUENCES", "MEAN", "RMS"}};
  for (const v1::Mismatch& mismatch : stats.mismatch()) {
    auto row = rows.begin();
    for (const Figure& figure : FiguresOf(mismatch)) {
      (row++)->push_back(figure.name == "lag" ? LagOf(mismatch)
                                              : Number(figure));
    }
    for (const v1::SequenceLogRatio& one : mismatch.sequence_log_ratio()) {
      sums.push_back(
          {LagOf(mismatch),
           fmt::format("{} to {}", one.length(), 2 * one.length() - 1),
           std::to_string(one.sequences()), NumberIf(true, one.mean()),
           NumberIf(true, one.rms())});
    }
  }
  std::string text = kMismatchTitle + Table(rows, "lr");
  if (sums.size() == 1) return text;
  return text + "\nThe log-ratio of whole sequences, by their length:\n" +
         Table(sums, "r");
}

// A row for each version and lag.
std::string MismatchRows(History versions) {
  std::vector<Row> rows = {{"VERSION", "STEP", "LAG", "TOKENS", "K1", "K3",
                            "MULT. ERROR", "PROB. GAP", "ESS", "CHI-SQUARE"}};
  for (const v1::VersionStats& stats : versions) {
    for (const v1::Mismatch& one : stats.mismatch()) {
      Row& row = rows.emplace_back(RowFor(stats));
      row.insert(
          row.end(),
          {LagOf(one), std::to_string(one.tokens()),
           NumberIf(one.has_k1(), one.k1()), NumberIf(one.has_k3(), one.k3()),
           NumberIf(one.has_multiplicative_error(), one.multiplicative_error()),
           NumberIf(one.has_probability_gap(), one.probability_gap()),
           NumberIf(one.has_effective_sample_size(),
                    one.effective_sample_size()),
           NumberIf(one.has_chi_square(), one.chi_square())});
    }
  }
  return rows.size() == 1 ? kNoMismatch : kMismatchTitle + Table(rows, "r");
}

}  // namespace

std::vector<std::string> Gaps(History versions) {
  std::vector<std::string> gaps;
  const std::string unsampled = Which(versions, [](auto& stats) {
    return stats.base_version() == 0 && stats.model().weights() > 0;
  });
  if (!unsampled.empty()) {
    gaps.push_back(fmt::format(
        "there is no sample of the masters for {}, so only the exact figures "
        "are known",
        unsampled));
  }
  const std::string thinned =
      Which(versions, [](auto& stats) { return stats.thinned(); });
  if (!thinned.empty()) {
    gaps.push_back(fmt::format(
        "the layers and tensors of {} are no longer kept, since that history "
        "is thinned; the model's totals remain",
        thinned));
  }
  return gaps;
}

std::string VersionStatsText(const v1::VersionStats& stats, v1::Detail detail) {
  const v1::Sticking& model = stats.model();
  const v1::Version& version = stats.version();
  std::string text =
      fmt::format("Version {} of run {}: step {}, mode {}{}\n\n",
                  version.number(), Quoted(version.run()), version.step(),
                  ModeName(static_cast<Mode>(version.mode())),
                  version.format() == v1::FORMAT_FP8 ? " in fp8" : "");
  text += Wrapped(Title(stats)) + StickingTable(model) + GapText({&stats, 1});
  if (stats.base_version() == version.number()) {
    text += "\nThis is the base version: later ones are compared with it.\n";
  }
  if (detail != v1::DETAIL_UNSPECIFIED) return text + PartTable(stats, detail);
  return text + UpdateSizeText(model, "the last update") +
         BinadeText(model, true) + StageText({&stats, 1}) + MismatchText(stats);
}

std::string RangeStatsText(History versions, v1::Detail detail) {
  const bool totals = detail == v1::DETAIL_UNSPECIFIED;
  std::vector<Row> rows = {WithStickingHeadings(
      {"VERSION", "STEP", totals ? "BASE" : PartHeading(detail)})};
  for (const v1::VersionStats& stats : versions) {
    const auto add = [&](const std::string& name, const v1::Sticking& figures) {
      Row row = RowFor(stats);
      row.push_back(name);
      rows.push_back(WithStickingCells(row, figures));
    };
    const uint64_t base = stats.base_version();
    if (totals) add(base > 0 ? std::to_string(base) : "-", stats.model());
    for (const v1::Part& part : PartsOf(stats, detail)) {
      add(Printable(part.name()), part.sticking());
    }
  }
  std::string text = fmt::format(
      "Sticking in run {}, since the base version (± one standard error):\n",
      Quoted(versions[0].version().run()));
  text +=
      Table(rows, totals ? "r" : "rrlr") + kStickingLegend + GapText(versions);
  return totals ? text + StageText(versions) + MismatchRows(versions) : text;
}

}  // namespace unstick::cli
