#include "main/settings.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "base/text.h"
#include "bridge/engines/spec.h"
#include "bridge/server/host.h"
#include "main/config_file.h"
#include "main/engine_flags.h"

namespace unstick {
namespace {

bool IsSetting(const CLI::Option& flag) {
  return !flag.get_group().empty() && flag.get_name() != "--help";
}

// Gives the flags that were not typed their values.
void Apply(const ConfigSection& section, CLI::App& command) {
  for (const ConfigEntry& entry : section.entries) {
    CLI::Option* flag = command.get_option_no_throw(entry.flag);
    if (flag == nullptr || !IsSetting(*flag) || entry.flag == "--config") {
      throw CLI::ValidationError(
          entry.place,
          fmt::format("{} is no setting of {}", Quoted(entry.flag.substr(2)),
                      command.get_name()));
    }
    if (flag->count() > 0 || entry.values.empty()) continue;
    try {
      flag->add_result(entry.values);
      flag->run_callback();
    } catch (const CLI::ParseError& error) {
      throw CLI::ValidationError(entry.place, error.what());
    }
  }
}

ConfigFile Read(const std::string& path) {
  absl::StatusOr<ConfigFile> file = ReadConfigFile(path);
  if (!file.ok()) throw CLI::ValidationError(MessageOf(file.status()));
  return *std::move(file);
}

void TakeEngines(const ConfigFile& file, ServerOptions& options) {
  for (const ConfigSection& section : file.engines) {
    CLI::App flags("", "an engine");
    v1::EngineSpec& spec = options.engines.emplace_back();
    AddEngineFlags(flags, "--url", spec);
    Apply(section, flags);
    absl::Status status = CompleteSpec(spec).status();
    if (spec.url().empty()) status = Invalid("this engine has no url");
    if (!options.join.empty()) {
      status =
          Invalid("engines belong in the coordinator's file, not a member's");
    }
    if (!status.ok())
      throw CLI::ValidationError(section.place, MessageOf(status));
  }
}

// A member passes over what is the coordinator's alone, so that one environment
// can serve a whole cluster.
ConfigSection OfEnvironment(const CLI::App& command, bool member) {
  ConfigSection section;
  const CLI::Option* join = command.get_option_no_throw("--join");
  for (const CLI::Option* flag : command.get_options()) {
    if (!IsSetting(*flag)) continue;
    const std::string name = flag->get_name();
    const std::string variable = VariableOf(name);
    const std::string value = Environment(variable.c_str());
    const auto excluded = flag->get_excludes();
    if (value.empty() || name == "--config" ||
        (member &&
         (name == "--http" || std::ranges::count(excluded, join) > 0))) {
      continue;
    }
    ConfigEntry entry = {name, {value}, variable};
    if (flag->get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll) {
      entry.values = absl::StrSplit(value, ',');
    }
    section.entries.push_back(std::move(entry));
  }
  return section;
}

bool IsMember(const CLI::App& command, const ConfigFile& file) {
  const CLI::Option* join = command.get_option_no_throw("--join");
  return join != nullptr &&
         (!join->empty() || !Environment("UNSTICK_JOIN").empty() ||
          std::ranges::count(file.top.entries, "--join", &ConfigEntry::flag) >
              0);
}

}  // namespace

std::string VariableOf(const std::string& flag) {
  std::string name = "UNSTICK_" + absl::AsciiStrToUpper(flag.substr(2));
  std::ranges::replace(name, '-', '_');
  return name;
}

std::string Configure(CLI::App& command, ServerOptions& options) {
  options.access.tokens = Environment("UNSTICK_TOKENS");
  if (command.count(kSupervisedFlag) > 0) return "";
  const CLI::Option* given = command.get_option("--config");
  std::string path =
      given->empty() ? Environment("UNSTICK_CONFIG") : given->results()[0];
  const ConfigFile file =
      given->empty() && path.empty() ? ConfigFile() : Read(path);
  Apply(OfEnvironment(command, IsMember(command, file)), command);
  Apply(file.top, command);
  // The parser has checked only those that were typed.
  for (const CLI::Option* flag : command.get_options()) {
    for (const CLI::Option* other : flag->get_excludes()) {
      if (flag->empty() || other->empty()) continue;
      throw CLI::ExcludesError(flag->get_name(), other->get_name());
    }
  }
  TakeEngines(file, options);
  return path;
}

void TakeEnginesFrom(const std::string& path, ServerOptions& options) {
  TakeEngines(Read(path), options);
}

}  // namespace unstick
