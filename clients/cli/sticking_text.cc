#include "clients/cli/sticking_text.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "figures/named.h"
#include "figures/sticking.h"

namespace unstick::cli {
namespace {

struct Known {
  const char* name;
  bool share;
  const char* heading;  // Null if it has no column.
  const char* meaning;
};

constexpr char kWithNearest[] = "the same by nearest rounding";

constexpr Known kFigures[] = {
    {"changed", true, "CHANGED", "differ from the previous version"},
    {"on_grid", true, "ON GRID", "of masters are bf16 values"},
    {"master_moved", true, "MOVED", "of masters have moved"},
    {"stuck", true, "STUCK", "of those are served unchanged"},
    {"stuck_nearest", true, "NEAREST", kWithNearest},
    {"update_delivered", false, "DELIVERED", "of the update is served"},
    {"update_delivered_nearest", false, "NEAREST", kWithNearest},
    {"master_moved_last", true, nullptr, "moved since the previous version"},
    {"stuck_last", true, nullptr, "of those are served unchanged"},
    {"stuck_nearest_last", true, nullptr, kWithNearest},
    {"rounding_error_mean", false, nullptr, "in steps of the grid"},
    {"rounding_error_rms", false, nullptr, "in steps of the grid"},
};

class Cells {
 public:
  explicit Cells(const v1::Sticking& figures) {
    for (Figure& figure : FiguresOf(figures)) {
      if (figure.value) values_[std::move(figure.name)] = *figure.value;
    }
  }

  bool Has(const Known& figure) const { return values_.contains(figure.name); }

  bool IsAllNoise(const Known& figure) const {
    return std::string_view(figure.name).starts_with("update_delivered") &&
           IsNoise(ErrorOf(figure));
  }

  std::string Value(const Known& figure) const {
    if (!Has(figure)) return "-";
    if (IsAllNoise(figure)) return "noise";
    const double value = values_.at(figure.name);
    return figure.share ? Percent(value) : fmt::format("{:.3f}", value);
  }

  // "± 0.12", or nothing if the figure is exact.
  std::string Error(const Known& figure) const {
    const double error = ErrorOf(figure);
    if (error == 0) return "";
    return figure.share ? fmt::format("± {:.2f}", 100 * error)
                        : fmt::format("± {:.3f}", error);
  }

 private:
  double ErrorOf(const Known& figure) const {
    const auto error = values_.find(std::string(figure.name) + "_stderr");
    return error == values_.end() ? 0 : error->second;
  }

  std::map<std::string, double> values_;
};

// "1/64", "8"
std::string AsFraction(int exponent) {
  return fmt::format("{}{:.0f}", exponent < 0 ? "1/" : "",
                     std::ldexp(1, std::abs(exponent)));
}

// "1.6e-02"
std::string AsMagnitude(int exponent) {
  return fmt::format("{:.1e}", std::ldexp(1, exponent));
}

// The first and the last bucket also hold all that lies beyond them.
std::string Bucket(int exponent, int lowest, int buckets,
                   std::string (*power_of_two)(int)) {
  const std::string from = power_of_two(exponent);
  const std::string to = power_of_two(exponent + 1);
  if (exponent == lowest) return "below " + to;
  return from + (exponent == lowest + buckets - 1 ? " and above" : " to " + to);
}

std::string PercentIf(bool present, double share) {
  return Percent(present ? std::optional(share) : std::nullopt);
}

}  // namespace

std::string Grouped(uint64_t count) {
  std::string text = std::to_string(count);
  for (size_t end = text.size(); end > 3; end -= 3) text.insert(end - 3, ",");
  return text;
}

std::string Percent(std::optional<double> share) {
  if (!share) return "-";
  if (*share > 0 && *share < 0.0001) return "<0.01%";
  if (*share > 0.9999 && *share < 1) return ">99.99%";
  return fmt::format("{:.2f}%", 100 * *share);
}

std::string PartHeading(v1::Detail detail) {
  return detail == v1::DETAIL_LAYERS ? "LAYER" : "TENSOR";
}

Row WithStickingHeadings(Row row) {
  for (const Known& figure : kFigures) {
    if (figure.heading != nullptr) row.emplace_back(figure.heading);
  }
  return row;
}

Row WithStickingCells(Row row, const v1::Sticking& figures) {
  const Cells cells(figures);
  for (const Known& figure : kFigures) {
    if (figure.heading == nullptr) continue;
    std::string& cell = row.emplace_back(cells.Value(figure));
    // The errors of shares are small, and would make the table too wide.
    const std::string error = figure.share ? "" : cells.Error(figure);
    if (!error.empty()) cell += " " + error;
  }
  return row;
}

std::string StickingTable(const v1::Sticking& figures) {
  const Cells cells(figures);
  std::vector<Row> rows;
  for (const Known& figure : kFigures) {
    if (!cells.Has(figure)) continue;
    rows.push_back({figure.name, cells.Value(figure), cells.Error(figure),
                    cells.IsAllNoise(figure) ? "too little movement to tell"
                                             : figure.meaning});
  }
  if (figures.saturated() > 0) {
    rows.push_back({"saturated", Grouped(figures.saturated()), "",
                    "masters were too large for their served type"});
  }
  if (rows.empty()) return "";
  const bool estimated =
      std::ranges::any_of(rows, [](const Row& row) { return !row[2].empty(); });
  return Table(rows, "lrl") + (estimated ? "± is one standard error.\n" : "");
}

std::string UpdateSizeText(const v1::Sticking& figures,
                           const std::string& update) {
  if (figures.update_size().empty()) return "";
  constexpr double kLongestBar = 40;
  std::vector<Row> rows = {{"HALF STEPS", "SHARE", ""}};
  for (const v1::UpdateSize& size : figures.update_size()) {
    Row& row = rows.emplace_back(
        Row{Bucket(size.exponent(), kSmallestUpdate, kUpdateSizes, AsFraction),
            Percent(size.share())});
    const auto bar = std::lround(kLongestBar * size.share());
    if (bar > 0) row.emplace_back(bar, '#');
  }
  return "\n" +
         Wrapped(fmt::format("Sizes of {}, in half steps of the grid. Nearest "
                             "rounding needs 1:",
                             update)) +
         Table(rows, "lrl");
}

std::string BinadeText(const v1::Sticking& figures, bool with_stuck) {
  if (figures.master_moved() == 0) return "";
  std::vector<Row> rows = {
      {"MAGNITUDE", "SHARE", "MOVED", "STUCK", "STUCK NEAREST"}};
  for (const v1::Binade& one : figures.binades()) {
    rows.push_back(
        {Bucket(one.exponent(), kLowestBinade, kBinades, AsMagnitude),
         Percent(one.share()),
         PercentIf(one.has_master_moved(), one.master_moved()),
         PercentIf(one.has_stuck(), one.stuck()),
         PercentIf(one.has_stuck_nearest(), one.stuck_nearest())});
  }
  if (!with_stuck) {
    rows[0][2] = "CHANGED";
    for (Row& row : rows) row.resize(3);
  }
  return "\nBy the size of the weight:\n" + Table(rows, "lr");
}

}  // namespace unstick::cli
