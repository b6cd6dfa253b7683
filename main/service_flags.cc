#include "main/service_flags.h"

#include <string>
#include <vector>

#include "main/access_flags.h"
#include "main/flag_types.h"
#include "main/settings.h"
#include "main/stats_flags.h"

namespace unstick {
namespace {

using Flags = std::vector<CLI::Option*>;

CLI::Option* AddSeconds(CLI::App& command, const char* name, double& value,
                        const char* help) {
  return command.add_option(name, value, help)->type_name("SECONDS");
}

Flags AddCoordinatorFlags(CLI::App& command, ServerOptions& options) {
  Flags flags = {
      AddRepeated(
          command, "--listen",
          [&](const std::string& address) {
            options.listen.push_back(address);
          },
          "HOST:PORT or unix:PATH; repeatable; port 0 picks one (default: a "
          "private Unix socket, and for a coordinator 127.0.0.1:7316)")
          ->type_name("ADDR"),
      command
          .add_option_function<std::string>(
              "--http",
              [&](const std::string& address) { options.http = address; },
              "Where a coordinator serves the status page and /metrics; port 0 "
              "picks one (default: 127.0.0.1:7317, or off with --listen)")
          ->type_name("HOST:PORT|off"),
      command
          .add_option("--state-dir", options.state_dir,
                      "Where a coordinator keeps the ledger (default: "
                      "~/.local/state/unstick)")
          ->type_name("DIR"),
      AddSeconds(command, "--peer-timeout", options.peer_timeout,
                 "How long a sidecar or a transfer may stall (default: 10)"),
      AddSeconds(command, "--idle-after", options.idle_after,
                 "After this long unused, a run gives way to others even if "
                 "its weights are only in memory (default: 600)"),
      command
          .add_option("--history", options.history,
                      "How many versions of each run keep their records and "
                      "figures (default: 0, for all)")
          ->transform(Whole())
          ->type_name("N")};
  for (CLI::Option* flag : AddGateFlags(command, options.access)) {
    flags.push_back(flag);
  }
  AddCredentialFlags(command, &options.access.insecure);
  flags.push_back(command.get_option("--insecure"));
  return flags;
}

Flags AddSidecarFlags(CLI::App& command, ServerOptions& options) {
  command
      .add_option("--join", options.join,
                  "Be a member of the coordinator at this address")
      ->type_name("ADDR")
      ->excludes("--peer-timeout", "--idle-after", "--history");
  return {
      AddSeconds(
          command, "--join-timeout", options.join_timeout,
          "How long to wait for the coordinator at the start (default: 60)"),
      AddChoice(command, "--hold", "device", "host", options.hold_on_device,
                "Keep versions on the GPU, or in pinned host memory (default: "
                "device)"),
      AddChoice(command, "--receive", "store", "stream", options.stores_slices,
                "Store subscribers' slices at each commit, or stream them "
                "through staging at each load (default: store)"),
      AddChoice(command, "--within-host", "map", "link",
                options.maps_within_host,
                "Read the buffers of this host's other sidecars directly, or "
                "use NCCL or Gloo (default: map)"),
      command
          .add_option("--nccl", options.nccl,
                      "NCCL's library (default: the Python environment's, or "
                      "libnccl.so.2)")
          ->type_name("PATH"),
      AddSize(command, "--memory-budget", options.memory_budget,
              "Such as 48GiB (default: 80% of the memory)"),
      AddSize(command, "--chunk-size", options.chunk_size,
              "The unit between a client and its sidecar (default: 8MiB, and "
              "more on a GPU)"),
      AddSize(command, "--bucket-size", options.bucket_size,
              "The largest unit between sidecars (default: 8MiB, or 64MiB on a "
              "GPU)"),
      AddSeconds(command, "--lease", options.lease_seconds,
                 "How long a load may take (default: 60)"),
      AddSeconds(command, "--device-timeout", options.device_timeout,
                 "How long one pass on the GPU may take (default: 60)"),
      command
          .add_option("--weights-dir", options.weights_dir,
                      "Keep the latest versions' weights here, to serve them "
                      "after a restart (default: in memory alone)")
          ->type_name("DIR"),
      command
          .add_option("--weights-kept", options.weights_kept,
                      "How many versions of each run stay there (default: 2)")
          ->transform(Whole(1))
          ->type_name("N"),
      command
          .add_option(
              "--threads", options.threads,
              "Threads for each pass on the CPU (default: the cores, up to 8)")
          ->transform(Whole(1))
          ->type_name("N")};
}

std::vector<std::string> AsTyped(const Flags& flags) {
  std::vector<std::string> words;
  for (const CLI::Option* flag : flags) {
    for (const std::string& value : flag->results()) {
      words.push_back(flag->get_name() + "=" + value);
    }
  }
  return words;
}

}  // namespace

void AddServiceCommands(CLI::App& app, ServiceCommand& command) {
  ServerOptions& options = command.options.server;
  const auto add = [&](const char* name, const char* help) -> CLI::App& {
    CLI::App& added = *app.add_subcommand(name, help);
    added.footer(
        "Prints `listening on ADDR` once it is ready. SIGTERM or Ctrl-C stops "
        "it.\nEach flag is also a variable, such as UNSTICK_STATE_DIR, and a "
        "key of "
        "--config.");
    added.add_flag(kSupervisedFlag)->group("");
    added
        .add_option("--exit-with", command.exit_with,
                    "Stop when this process ends")
        ->transform(Whole(1))
        ->type_name("PID");
    added
        .add_option("--config",
                    "A TOML file with these flags as its keys, and [[engines]]")
        ->type_name("FILE");
    return added;
  };
  const auto start_server = [](const HostOptions& all) {
    return StartServer(all.server);
  };

  CLI::App& serve =
      add("serve",
          "Run a sidecar, with the coordinator inside unless it joins one");
  AddCoordinatorFlags(serve, options);
  serve
      .add_option("--device", options.device,
                  "auto, cpu or cuda:N (default: auto)")
      ->type_name("DEVICE");
  serve
      .add_option("--name", options.name,
                  "As `status` shows it (default: HOST/DEVICE)")
      ->type_name("NAME");
  serve.add_option("--place", options.place)->group("");  // For `host`.
  AddSidecarFlags(serve, options);
  AddStatsFlags(serve, options.stats);
  serve.callback([&, start_server] {
    Configure(serve, options);
    command.start = start_server;
  });

  CLI::App& coordinator = add("coordinator", "Run a coordinator alone");
  AddCoordinatorFlags(coordinator, options);
  AddStatsFlags(coordinator, options.stats);
  // For `host`, which has passed on the file's other settings as flags.
  coordinator
      .add_option_function<std::string>(
          "--engines-from",
          [&](const std::string& path) { TakeEnginesFrom(path, options); })
      ->group("");
  coordinator.callback([&, start_server] {
    Configure(coordinator, options);
    options.device = kNoDevice;
    command.start = start_server;
  });

  CLI::App& host = add("host", "Run and supervise a sidecar for each GPU");
  Flags of_coordinator = AddCoordinatorFlags(host, options);
  host.add_option(
          "--devices", command.options.devices,
          "Such as cuda:0,cuda:2 or cpu,cpu (default: all, for every GPU)")
      ->type_name("LIST");
  Flags of_sidecars = AddSidecarFlags(host, options);
  of_sidecars.push_back(host.get_option("--max-clients"));
  for (CLI::Option* flag : AddStatsFlags(host, options.stats)) {
    of_coordinator.push_back(flag);
  }
  host.get_option("--join")->excludes("--listen", "--tls-cert", "--tls-key",
                                      "--tokens-file");
  host.callback([&, of_coordinator, of_sidecars] {
    const std::string config = Configure(host, options);
    command.options.coordinator_flags = AsTyped(of_coordinator);
    if (!options.engines.empty()) {
      command.options.coordinator_flags.push_back("--engines-from=" + config);
    }
    command.options.sidecar_flags = AsTyped(of_sidecars);
    command.start = StartHost;
  });
}

}  // namespace unstick
