#include "main/access_flags.h"

#include <cstdlib>
#include <string>

#include "main/flag_types.h"
#include "main/settings.h"

namespace unstick {
namespace {

constexpr char kAccessGroup[] = "Access";

// An unset variable in a script must not turn a protection off.
CLI::Option* AsFile(CLI::Option* flag) {
  return flag->type_name("FILE")
      ->group(kAccessGroup)
      ->check([](const std::string& path) {
        return path.empty() ? "is empty" : "";
      });
}

void Export(const char* flag, const std::string& value) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there are no threads yet.
  setenv(VariableOf(flag).c_str(), value.c_str(), /*overwrite=*/1);
}

}  // namespace

std::vector<CLI::Option*> AddGateFlags(CLI::App& command,
                                       AccessOptions& options) {
  return {
      AsFile(command.add_option(
          "--tls-cert", options.tls_cert,
          "The certificate chain in PEM, for TLS on every TCP address")),
      AsFile(command.add_option("--tls-key", options.tls_key,
                                "Its private key in PEM")),
      AsFile(command.add_option(
          "--tokens-file", options.tokens_file,
          "Lines of `TOKEN SCOPE[,SCOPE...]`, out of stats, read, publish and "
          "admin (default: the text in UNSTICK_TOKENS)")),
      command
          .add_option("--max-clients", options.max_clients,
                      "The most sessions at a time (default: 10000, or fewer "
                      "if `ulimit -n` is low)")
          ->transform(Whole(1))
          ->check(CLI::Range(1, 1'000'000).description(""))
          ->type_name("N")
          ->group(kAccessGroup)};
}

void AddCredentialFlags(CLI::App& command, bool* insecure) {
  const auto add = [&](const char* flag, const char* help) {
    AsFile(command.add_option_function<std::string>(
        flag, [flag](const std::string& path) { Export(flag, path); }, help));
  };
  add("--token-file",
      "Holds the token to show over TCP (default: the token in UNSTICK_TOKEN)");
  add("--tls-ca",
      "Connect with TLS, and trust the authorities in this PEM file");
  command
      .add_flag_function(
          "--insecure",
          [insecure](int64_t count) {
            Export("--insecure", count > 0 ? "1" : "0");
            if (insecure != nullptr) *insecure = count > 0;
          },
          insecure != nullptr
              ? "Allow addresses beyond loopback without TLS and tokens"
              : "Allow a token to leave this host without TLS")
      ->check(
          CLI::IsMember({"true", "false", "1", "0", "yes", "no", "on", "off"},
                        CLI::ignore_case)
              .description(""))
      ->group(kAccessGroup);
}

}  // namespace unstick
