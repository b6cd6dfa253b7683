#include <fmt/core.h>

#include <string_view>

#include "clients/cli/stats_output.h"
#include "figures/named.h"

namespace unstick::cli {
namespace {

using google::protobuf::Message;

// Quotes alone would not stop a spreadsheet from running a name as a formula.
// One that starts with the apostrophe gets another, so that it can be undone.
std::string TextField(std::string_view text) {
  const size_t start = text.find_first_not_of(' ');
  const bool guarded = start != std::string_view::npos &&
                       text.find_first_of("=+-@\t\r'", start) == start;
  std::string field = guarded ? "\"'" : "\"";
  for (char c : text) field.append(c == '"' ? 2 : 1, c);
  return field + '"';
}

std::string Headings(const Message& message, std::string_view ending = "") {
  std::string text;
  for (const Figure& figure : FiguresOf(message)) {
    text += fmt::format(",{}{}", figure.name, ending);
  }
  return text;
}

std::string Values(const Message& message) {
  std::string text;
  for (const Figure& figure : FiguresOf(message)) {
    text += ',';
    if (!figure.value) continue;
    text += figure.whole ? fmt::format("{:.0f}", *figure.value)
                         : fmt::format("{}", *figure.value);
  }
  return text;
}

constexpr char kVersionHeadings[] = "run,version,step";

std::string VersionValues(const v1::Version& version) {
  return fmt::format("{},{},{}", TextField(version.run()), version.number(),
                     version.step());
}

}  // namespace

std::string StickingCsv(std::span<const v1::VersionStats> versions,
                        v1::Detail detail) {
  const bool totals = detail == v1::DETAIL_UNSPECIFIED;
  std::string text = fmt::format("{},base_version", kVersionHeadings);
  if (!totals) text += detail == v1::DETAIL_LAYERS ? ",layer" : ",tensor";
  text += Headings(v1::Sticking());
  if (totals) text += Headings(v1::Stages(), "_seconds") + ",waited_for";
  text += '\n';
  for (const v1::VersionStats& stats : versions) {
    std::string start = VersionValues(stats.version()) + ',';
    if (stats.base_version() > 0) start += std::to_string(stats.base_version());
    if (totals) {
      const v1::Stages& stages = stats.stages();
      text += fmt::format(
          "{}{}{},{}\n", start, Values(stats.model()), Values(stages),
          stages.has_waited() ? TextField(stages.waited_for()) : "");
    }
    for (const v1::Part& part : PartsOf(stats, detail)) {
      text += fmt::format("{},{}{}\n", start, TextField(part.name()),
                          Values(part.sticking()));
    }
  }
  return text;
}

std::string MismatchCsv(std::span<const v1::VersionStats> versions) {
  std::string text = kVersionHeadings + Headings(v1::Mismatch()) + '\n';
  for (const v1::VersionStats& stats : versions) {
    for (const v1::Mismatch& mismatch : stats.mismatch()) {
      text += VersionValues(stats.version()) + Values(mismatch) + '\n';
    }
  }
  return text;
}

}  // namespace unstick::cli
