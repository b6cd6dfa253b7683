#include "clients/cli/table.h"

#include <algorithm>

namespace unstick::cli {
namespace {

size_t Width(std::string_view text) {
  return std::count_if(text.begin(), text.end(),
                       [](char c) { return (c & 0xC0) != 0x80; });
}

}  // namespace

std::string Table(const std::vector<Row>& rows, std::string_view sides) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], Width(row[i]));
    }
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      if (widths[i] == 0) continue;
      const std::string gap(widths[i] - Width(row[i]), ' ');
      if (sides[std::min(i, sides.size() - 1)] == 'r') {
        text += "  " + gap + row[i];
      } else {
        text += "  " + row[i] + gap;
      }
    }
    while (text.ends_with(' ')) text.pop_back();
    text += '\n';
  }
  return text;
}

std::string Wrapped(std::string_view text, const std::string& lead) {
  constexpr size_t kColumns = 80;
  const size_t indent = Width(lead);
  std::string lines = lead;
  size_t column = indent;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' '));
    text.remove_prefix(std::min(text.size(), word.size() + 1));
    if (column > indent && column + 1 + Width(word) > kColumns) {
      lines += '\n' + std::string(indent, ' ');
      column = indent;
    } else if (column > indent) {
      lines += ' ';
      ++column;
    }
    lines += word;
    column += Width(word);
  }
  return lines + '\n';
}

}  // namespace unstick::cli
