#include "main/client_flags.h"
#include "main/commands.h"
#include "main/engine_flags.h"

namespace unstick {
namespace {

using cli::Arguments;

void AddRunCommands(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  CLI::App& runs = *app.add_subcommand("runs", "List runs, and delete them");
  runs.require_subcommand(1);
  const auto add = CommandsOf(runs, client);
  AddAddress(add("list", cli::ListRuns, "Show each run and who uses it", ""),
             arguments);
  CLI::App& remove = add(
      "delete", cli::DeleteRun,
      "Remove a run, with its versions, statistics and weights",
      "Pinned versions go too. Stop its trainer and remove its engines first.");
  remove.add_option("NAME", arguments.run, "The run")
      ->required()
      ->type_name("");
  AddAddress(remove, arguments);
}

void AddVersionCommands(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  const auto add = CommandsOf(app, client);
  for (CLI::App* command :
       {&add("pin", cli::Pin, "Keep a version loadable until it is unpinned",
             "Only with --weights-dir does it outlast a restart."),
        &add("unpin", cli::Unpin, "Let a pinned version go", ""),
        &add(
            "rollback", cli::RollBack,
            "Commit an older version's bits as a new version",
            "A trainer goes on as it was, and its next step replaces them.")}) {
    AddNumber(*command, "VERSION", arguments.version,
              "As `unstick versions` lists it", 1)
        ->required()
        ->type_name("");
    AddSidecar(*command, arguments);
    AddTimeout(*command, arguments, "The longest wait (default: 120)");
  }
}

}  // namespace

void AddControlCommands(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  const auto add = CommandsOf(app, client);

  CLI::App& ping =
      add("ping", cli::Ping, "Check that a sidecar or coordinator can serve",
          "Unlike `status`, it does not need a member's coordinator.");
  ping.add_flag("--alive", arguments.only_alive,
                "Succeed if it answers at all, for a probe that restarts it");
  AddAddress(ping, arguments);
  AddSidecar(
      add("status", cli::Status, "Show who publishes and who holds what", ""),
      arguments, "Only this run (default: all)");

  CLI::App& versions =
      add("versions", cli::Versions, "List a run's versions", "");
  AddSidecar(versions, arguments);
  AddNumber(versions, "--last", arguments.last, "Only the newest N", 1);

  CLI::App& watch =
      add("watch", cli::Watch, "Print versions as they are committed",
          "With --json, each version is one line.");
  AddSidecar(watch, arguments);
  AddNumber(watch, "--after", arguments.after,
            "Start above this version (default: with the current one)");
  AddNumber(watch, "--count", arguments.count, "Stop after N versions", 1);
  AddTimeout(watch, arguments, "Fail if still watching after this long");

  for (CLI::App* command :
       {&add("release", cli::Release, "Have a sidecar hand its GPU memory back",
             "It works on from pinned host memory, until `unstick reclaim`."),
        &add("reclaim", cli::Reclaim,
             "Have a sidecar take its GPU memory again", "")}) {
    AddAddress(*command, arguments);
    command
        ->add_option("--gpu", arguments.gpu,
                     "The sidecar of this GPU, as `nvidia-smi -L` names it "
                     "(default: the one at the address)")
        ->type_name("UUID");
    AddTimeout(*command, arguments,
               "The longest wait for a step or loads (default: 60)");
  }
  AddVersionCommands(app, client);
  AddRunCommands(app, client);
}

void AddEngineCommands(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  CLI::App& engines = *app.add_subcommand(
      "engines", "Keep inference servers on the current version");
  engines.require_subcommand(1);
  const auto add = CommandsOf(engines, client);

  CLI::App& adding =
      add("add", cli::AddEngine, "Have the coordinator drive a server",
          "Example: unstick engines add http://localhost:8000");
  AddEngineFlags(adding, "URL", arguments.engine);
  AddAddress(adding, arguments);

  AddSidecar(add("list", cli::ListEngines, "Show what each engine serves", ""),
             arguments, "Only this run (default: all)");

  CLI::App& remove = add("remove", cli::RemoveEngine,
                         "Leave an engine as it is, and drive it no more", "");
  remove
      .add_option("NAME", *arguments.engine.mutable_name(), "Its name or URL")
      ->required()
      ->type_name("");
  AddAddress(remove, arguments);

  CLI::App& wait = add("wait", cli::WaitForEngines,
                       "Wait until a run's engines serve a version",
                       "Engines that are asleep are not waited for.");
  AddNumber(wait, "--version", arguments.version,
            "This one or a later one (default: the current one)", 1);
  AddSidecar(wait, arguments);
  AddTimeout(wait, arguments, "The longest wait (default: 120)");
}

}  // namespace unstick
