// Kinds of flag that several commands use.
#ifndef UNSTICK_MAIN_FLAG_TYPES_H_
#define UNSTICK_MAIN_FLAG_TYPES_H_

#include <CLI/CLI.hpp>
#include <cstdint>
#include <functional>
#include <string>

namespace unstick {

// CLI11 alone would read -1 as 2^64 - 1, and 010 as eight.
CLI::Validator Whole(uint64_t least = 0);

CLI::Option* AddSize(CLI::App& command, const char* name, uint64_t& value,
                     const char* help);

CLI::Option* AddChoice(CLI::App& command, const char* name,
                       const std::string& first, const std::string& second,
                       bool& is_first, const char* help);

// Each use of the flag takes one value, so positional arguments may follow.
CLI::Option* AddRepeated(CLI::App& command, const char* name,
                         const std::function<void(std::string)>& add,
                         const std::string& help);

}  // namespace unstick

#endif  // UNSTICK_MAIN_FLAG_TYPES_H_
