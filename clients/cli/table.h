// Lays text out for a terminal.
#ifndef UNSTICK_CLIENTS_CLI_TABLE_H_
#define UNSTICK_CLIENTS_CLI_TABLE_H_

#include <string>
#include <string_view>
#include <vector>

namespace unstick::cli {

using Row = std::vector<std::string>;

// Indented, in columns as wide as their cells. No row is longer than the first.
// `sides` has an 'l' or an 'r' for each column, and its last is for the rest.
std::string Table(const std::vector<Row>& rows, std::string_view sides = "l");

// A paragraph that fits 80 columns, unless a word does not. Its first line
// starts with `lead`, and the others are indented as far.
std::string Wrapped(std::string_view text, const std::string& lead = "");

}  // namespace unstick::cli

#endif  // UNSTICK_CLIENTS_CLI_TABLE_H_
