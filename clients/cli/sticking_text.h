// Sticking figures for people, whether they are of a run or of checkpoints.
#ifndef UNSTICK_CLIENTS_CLI_STICKING_TEXT_H_
#define UNSTICK_CLIENTS_CLI_STICKING_TEXT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "clients/cli/table.h"
#include "unstick/v1/stats.pb.h"

namespace unstick::cli {

// "1,234,567"
std::string Grouped(uint64_t count);

// "12.34%" or "-". Only none and all read as 0.00% and 100.00%.
std::string Percent(std::optional<double> share);

// "LAYER" or "TENSOR"
std::string PartHeading(v1::Detail detail);

// The main figures as columns, added to the end of a row.
Row WithStickingHeadings(Row row);
Row WithStickingCells(Row row, const v1::Sticking& figures);
// Goes under such a table.
inline constexpr char kStickingLegend[] =
    "NEAREST is the figure on its left, for rounding to the nearest value.\n";

// Each figure that has a value, with what it means.
std::string StickingTable(const v1::Sticking& figures);

// The histograms, each under a title, or nothing if they are empty.
std::string UpdateSizeText(const v1::Sticking& figures,
                           const std::string& update);
std::string BinadeText(const v1::Sticking& figures, bool with_stuck);

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_STICKING_TEXT_H_
