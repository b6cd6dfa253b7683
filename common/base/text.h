// Numbers, lists and users' text, as they appear in messages.
#ifndef UNSTICK_BASE_TEXT_H_
#define UNSTICK_BASE_TEXT_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace unstick {

// Escapes control characters, and any bytes that are not UTF-8, so that a name
// cannot drive a terminal or break a line.
std::string Printable(std::string_view text);
bool IsPrintable(std::string_view text);

// 'text', printable and cut to a readable length.
std::string Quoted(std::string_view text);

// "[2, 3]"
std::string FormatShape(std::span<const uint64_t> shape);

// "256.6 MiB"
std::string FormatBytes(uint64_t bytes);

// "1 tensor", "2 tensors"
std::string Counted(uint64_t count, std::string_view noun);

// "a, b, c and 7 more"
std::string JoinSome(std::span<const std::string> items,
                     std::string_view separator = ", ");

// 32 hexadecimal digits that nobody can guess.
std::string RandomId();

}  // namespace unstick

#endif  // UNSTICK_BASE_TEXT_H_
