#include "main/engine_flags.h"

#include <absl/strings/ascii.h>

#include <filesystem>
#include <fstream>

#include "base/status.h"
#include "base/text.h"
#include "main/flag_types.h"
#include "proto/engine_words.h"

namespace unstick {
namespace {

// Protocol Buffers would refuse the whole request, without saying why.
std::string Checked(const char* flag, const std::string& text) {
  std::string spaced = text;
  std::replace_if(spaced.begin(), spaced.end(), absl::ascii_isspace, ' ');
  if (IsPrintable(spaced)) return text;
  throw CLI::ValidationError(flag, Quoted(text) + " is not text");
}

// A stream, so that it may be a pipe.
std::string ReadKey(const std::string& path) {
  std::string key;
  std::getline(std::ifstream(path), key);
  absl::StripAsciiWhitespace(&key);
  if (!key.empty() && IsPrintable(key)) return key;
  throw CLI::ValidationError("--api-key-file",
                             "cannot read a key from " + Quoted(path));
}

void AddRule(const std::string& text, v1::EngineSpec& spec) {
  const size_t split = Checked("--rename", text).rfind('=');
  if (split == std::string::npos) {
    throw CLI::ValidationError("--rename",
                               Quoted(text) + " is not REGEX=REPLACEMENT");
  }
  v1::RenameRule& rule = *spec.add_rename();
  rule.set_pattern(text.substr(0, split));
  rule.set_replacement(text.substr(split + 1));
}

}  // namespace

void AddEngineFlags(CLI::App& command, const char* url, v1::EngineSpec& spec) {
  const auto add = [&](const char* flag, const char* type, const char* help,
                       const std::function<void(const std::string&)>& take) {
    return command
        .add_option_function<std::string>(
            flag, [=](const std::string& text) { take(Checked(flag, text)); },
            help)
        ->type_name(type);
  };
  using Text = const std::string&;
  add(url, "", "Such as http://localhost:8000", [&](Text text) {
    spec.set_url(text);
  })->required();
  add("--name", "NAME", "As `status` shows it (default: HOST:PORT)",
      [&](Text text) { spec.set_name(text); });
  add("--run", "NAME", "The run (default: default)",
      [&](Text text) { spec.set_run(text); });
  add("--route", "auto|plugin|nccl|folder",
      "How weights reach it (default: auto)",
      [&](Text text) {
        spec.set_route(RouteFromName(text).value_or(spec.route()));
      })
      ->check(
          CLI::IsMember({"auto", "plugin", "nccl", "folder"}).description(""));
  add("--in-flight", "drain|abort|keep",
      "What becomes of running requests at an update (default: drain)",
      [&](Text text) {
        spec.set_in_flight(InFlightFromName(text).value_or(spec.in_flight()));
      })
      ->check(CLI::IsMember({"drain", "abort", "keep"}).description(""));
  add("--in-turn", "GROUP", "Engines of one group update one at a time",
      [&](Text text) { spec.set_in_turn(text); });
  command
      .add_option_function<double>(
          "--serve-share", [&](double share) { spec.set_serve_share(share); },
          "The least share of the time for which it serves, unless somebody "
          "waits for it; from 0 to below 1 (default: 0.75)")
      ->type_name("SHARE");
  AddRepeated(
      command, "--rename", [&](Text text) { AddRule(text, spec); },
      "Turn the run's tensor names into the engine's; repeatable")
      ->type_name("REGEX=REPLACEMENT");
  AddRepeated(
      command, "--skip",
      [&](Text text) { spec.add_skip(Checked("--skip", text)); },
      "Leave out the tensors whose names match; repeatable")
      ->type_name("REGEX");
  add("--sidecar", "ADDR",
      "Where its workers find a sidecar (default: on their host)",
      [&](Text text) { spec.set_sidecar(text); });
  add("--folder", "DIR", "Write each version there, and have it reloaded",
      [&](Text text) {
        spec.set_folder(
            text.empty() ? ""
                         : std::filesystem::absolute(text).lexically_normal());
      });
  command
      .add_option_function<uint32_t>(
          "--keep-last", [&](uint32_t count) { spec.set_keep_last(count); },
          "How many versions stay in the folder (default: 2)")
      ->transform(Whole(1))
      ->type_name("N");
  add("--reload-path", "PATH",
      "What to POST to when a folder is ready (default: the engine's own "
      "route)",
      [&](Text text) { spec.set_reload_path(text); });
  add("--reload-body", "JSON", "What to send there, with {path} and {version}",
      [&](Text text) { spec.set_reload_body(text); });
  command
      .add_option_function<double>(
          "--verify-every",
          [&](double seconds) { spec.set_verify_every_seconds(seconds); },
          "Between full read-backs while it serves; 0 is never (default: 60)")
      ->type_name("SECONDS");
  command
      .add_option_function<double>(
          "--timeout",
          [&](double seconds) { spec.set_timeout_seconds(seconds); },
          "The longest wait for a drain, a load or any other call (default: "
          "120)")
      ->type_name("SECONDS");
  add("--api-key-file", "FILE", "Holds the server's API key", [&](Text path) {
    spec.set_api_key(ReadKey(path));
    spec.set_api_key_file(Printable(std::filesystem::absolute(path).native()));
  });
}

}  // namespace unstick
