#include "main/flag_types.h"

#include <charconv>

#include "base/status.h"
#include "base/text.h"

namespace unstick {

CLI::Validator Whole(uint64_t least) {
  return {
      [least](std::string& text) -> std::string {
        uint64_t value = 0;
        const char* end = text.data() + text.size();
        const auto parsed = std::from_chars(text.data(), end, value);
        if (parsed.ec != std::errc() || parsed.ptr != end || value < least) {
          return fmt::format("{} is not a whole number from {} to 2^64 - 1",
                             Quoted(text), least);
        }
        text = std::to_string(value);
        return "";
      },
      ""};
}

CLI::Option* AddSize(CLI::App& command, const char* name, uint64_t& value,
                     const char* help) {
  return command.add_option(name, value, help)
      ->transform(Whole(1))
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->type_name("SIZE");
}

CLI::Option* AddChoice(CLI::App& command, const char* name,
                       const std::string& first, const std::string& second,
                       bool& is_first, const char* help) {
  return command
      .add_option_function<std::string>(
          name,
          [&is_first, first](const std::string& word) {
            is_first = word == first;
          },
          help)
      ->check(CLI::IsMember({first, second}).description(""))
      ->type_name(first + "|" + second);
}

CLI::Option* AddRepeated(CLI::App& command, const char* name,
                         const std::function<void(std::string)>& add,
                         const std::string& help) {
  return command.add_option(name, help)
      ->type_size(1)
      ->expected(1)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->each(add);
}

}  // namespace unstick
