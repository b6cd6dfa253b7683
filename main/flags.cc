#include "main/flags.h"

#include <absl/strings/str_split.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdio>
#include <limits>
#include <string>
#include <vector>

#include "base/release.h"
#include "base/text.h"
#include "base/wait.h"
#include "checkpoint/record.h"
#include "main/access_flags.h"
#include "main/engine_flags.h"
#include "main/flag_types.h"
#include "main/service_flags.h"
#include "model/names.h"

namespace unstick {
namespace {

using cli::Arguments;

template <typename T>
CLI::Option* AddNumber(CLI::App& command, const char* name, T& value,
                       const char* help, uint64_t least = 0) {
  return command
      .add_option_function<uint64_t>(
          name, [&value](uint64_t given) { value = given; }, help)
      ->transform(Whole(least))
      ->type_name("N");
}

void AddTimeout(CLI::App& command, Arguments& arguments, const char* help) {
  command
      .add_option_function<double>(
          "--timeout",
          [&](double seconds) {
            const absl::Status valid = CheckSeconds("--timeout", seconds);
            if (!valid.ok()) throw CLI::ValidationError(MessageOf(valid));
            arguments.timeout = seconds;
          },
          help)
      ->type_name("SECONDS");
}

void AddAddress(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--address", arguments.address,
                  "HOST:PORT or unix:PATH (default: UNSTICK_ADDRESS, or the "
                  "socket of a default `unstick serve`)")
      ->type_name("ADDR");
  AddCredentialFlags(command, /*insecure=*/nullptr);
}

void AddSidecar(CLI::App& command, Arguments& arguments,
                const char* run_help = "The run (default: default)") {
  AddAddress(command, arguments);
  command.add_option("--run", arguments.run, run_help)->type_name("NAME");
}

void AddTransport(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--transport", arguments.transport,
                  "Shared memory or a gRPC stream (default: auto)")
      ->check(CLI::IsMember({"auto", "shared", "stream"}).description(""))
      ->type_name("auto|shared|stream");
}

void AddRounding(CLI::App& command, Settings& settings, const char* mode_help) {
  AddNumber(command, "--seed", settings.seed, "The rounding seed (default: 0)");
  command
      .add_option_function<std::string>(
          "--mode",
          [&](const std::string& name) { settings.mode = ModeFromName(name); },
          mode_help)
      ->check(CLI::IsMember({"stochastic", "held", "nearest", "fp16"})
                  .description(""))
      ->type_name("stochastic|held|nearest|fp16");
  AddNumber(command, "--redraw-every", settings.redraw_every,
            "Steps for which a stochastic draw lasts (default: 1)", 1);
}

void AddKeepAndTie(CLI::App& command, Arguments& arguments,
                   const char* keep_help) {
  Settings& settings = arguments.settings;
  AddRepeated(
      command, "--keep",
      [&](const std::string& pattern) {
        if (!settings.keep) settings.keep.emplace();
        settings.keep->insert(pattern);
      },
      keep_help)
      ->type_name("GLOB");
  AddRepeated(
      command, "--tie",
      [&](const std::string& names) {
        arguments.ties.push_back(absl::StrSplit(names, '='));
      },
      "Declare that these names are one tensor; repeatable")
      ->type_name("NAME=NAME");
}

void AddCheckpoint(CLI::App& command, Arguments& arguments) {
  command
      .add_option("CHECKPOINT", arguments.checkpoint,
                  "A safetensors file or a Hugging Face folder")
      ->required()
      ->type_name("");
  AddNumber(command, "--step", arguments.step,
            "The optimizer step, which selects the random draw. With the other "
            "settings, it comes from the folder's record if it has one");
  command.add_flag("--masters", arguments.all_are_masters,
                   "Round fp32 tensors even in a folder whose weights mostly "
                   "have 16 or 8 bits");
  AddRounding(command, arguments.settings,
              "How to round (default: stochastic)");
  Settings& settings = arguments.settings;
  command
      .add_option_function<std::string>(
          "--format",
          [&](const std::string& name) {
            settings.format = name == "fp8" ? Format::kFp8 : Format::kBf16;
          },
          "What the linear layers are served in. If it is given, weights of 16 "
          "or 8 bits are converted too (default: bf16)")
      ->check(CLI::IsMember({"bf16", "fp8"}).description(""))
      ->type_name("bf16|fp8");
  AddRepeated(
      command, "--quantize",
      [&](const std::string& pattern) { settings.quantize.insert(pattern); },
      "Serve matching tensors in fp8, in place of the linear layers, or with a "
      "leading ! leave them out; repeatable")
      ->type_name("GLOB");
  AddKeepAndTie(command, arguments,
                "Leave fp32 tensors with matching names unrounded; repeatable");
}

void AddOutput(CLI::App& command, Arguments& arguments) {
  command
      .add_option("OUT", arguments.out,
                  "OUT.safetensors, or a folder that engines can load")
      ->required()
      ->type_name("");
  command.add_flag("--overwrite", arguments.overwrite,
                   "Replace a file even if Unstick did not write it");
  AddSize(command, "--part-size", arguments.part_bytes,
          "Split a folder's weights into files of at most this, such as 5GB "
          "(default: one file)");
}

absl::StatusOr<int> ExitCodeOf(absl::StatusOr<int> code) { return code; }
absl::StatusOr<int> ExitCodeOf(const absl::Status& status) {
  RETURN_IF_ERROR(status);
  return 0;
}

// Throws if flags do not go together.
using FlagCheck = void (*)(const CLI::App&, const Arguments&);

// Returns a function that adds a command under `parent`.
auto CommandsOf(CLI::App& parent, ClientCommand& client) {
  return [&](const char* name, auto* run, const char* help, const char* footer,
             FlagCheck check = nullptr) -> CLI::App& {
    CLI::App& command = *parent.add_subcommand(name, help);
    command.footer(footer)->callback([&client, &command, run, check] {
      if (check != nullptr) check(command, client.arguments);
      client.run = [run](const Arguments& arguments) {
        return ExitCodeOf(run(arguments));
      };
    });
    command.add_flag("--json", client.arguments.json,
                     "Print JSON, for programs");
    return command;
  };
}

void AddDetail(CLI::App& command, Arguments& arguments) {
  command.add_flag("--layers", arguments.layers, "Each layer");
  command.add_flag("--tensors", arguments.tensors,
                   "Each tensor, the worst first");
  AddNumber(command, "--worst", arguments.worst, "Only the worst N tensors", 1);
}

// Refuses the first of `flags` that was given, as in "--seed needs --mode".
void Refuse(const CLI::App& command, std::initializer_list<const char*> flags,
            const std::string& why) {
  for (const char* flag : flags) {
    if (command.count(flag) == 0) continue;
    throw CLI::ValidationError(fmt::format("{} {}", flag, why));
  }
}

void Exclude(const CLI::App& command, const char* flag,
             std::initializer_list<const char*> others) {
  if (command.count(flag) == 0) return;
  Refuse(command, others, fmt::format("does not go with {}", flag));
}

void CheckStatsFlags(const CLI::App& command, const Arguments& arguments) {
  Exclude(command, "--version", {"--from", "--to", "--last"});
  Exclude(command, "--from", {"--last"});
  Exclude(command, "--layers", {"--tensors", "--worst"});
  Exclude(command, "--json", {"--csv"});
  Exclude(command, "--mismatch", {"--layers", "--tensors", "--worst"});
  if (!arguments.csv) Refuse(command, {"--mismatch"}, "needs --csv");
  if (arguments.to > 0 && arguments.from > arguments.to) {
    Refuse(command, {"--from"}, "is above --to");
  }
}

void AddStats(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  CLI::App& stats = CommandsOf(app, client)(
      "stats", cli::Stats, "Show sticking, stage times and mismatch",
      "Example: unstick stats --last 20 --worst 5 --csv", CheckStatsFlags);
  AddSidecar(stats, arguments);
  AddNumber(stats, "--version", arguments.version,
            "One version (default: the current one)", 1);
  AddNumber(stats, "--from", arguments.from,
            "A range's first version (default: 1)", 1);
  AddNumber(stats, "--to", arguments.to,
            "A range's last version (default: the current one)", 1);
  AddNumber(stats, "--last", arguments.last, "A range of the newest N", 1);
  AddDetail(stats, arguments);
  stats.add_flag("--csv", arguments.csv, "Print CSV, for spreadsheets");
  stats.add_flag("--mismatch", arguments.mismatch,
                 "With --csv: the mismatch, a row for each version and lag");
}

double LearningRate(const std::string& text) {
  using Fp32 = std::numeric_limits<float>;
  double value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec == std::errc() && parsed.ptr == end && value >= Fp32::min() &&
      value <= Fp32::max()) {
    return value;
  }
  throw CLI::ValidationError(fmt::format(
      "--lr must be a positive number in fp32's range, such as 5e-7, not {}",
      Quoted(text)));
}

void CheckHasStep(const CLI::App& /*command*/, const Arguments& arguments) {
  if (arguments.step || HasRecord(arguments.checkpoint)) return;
  throw CLI::ValidationError(
      fmt::format("--step is required, since the checkpoint has no {}",
                  kRoundingRecordFile));
}

void CheckDoctorFlags(const CLI::App& command, const Arguments& arguments) {
  const size_t given = command.count("CHECKPOINT") + command.count("AFTER");
  if ((given > 0 && arguments.checkpoint.empty()) ||
      (given > 1 && arguments.later_checkpoint.empty())) {
    throw CLI::ValidationError("a checkpoint's path is empty");
  }
  if (arguments.examine_gpus) {
    Refuse(command,
           {"AFTER", "--address", "--run", "--lr", "--layers", "--tensors",
            "--worst", "--mode", "--seed", "--redraw-every", "--before-step",
            "--after-step"},
           "does not go with --gpu");
    if (given == 0)
      Refuse(command, {"--ranks", "--keep", "--tie"}, "needs a checkpoint");
    return;
  }
  Refuse(command, {"--ranks", "--nccl", "--timeout"}, "needs --gpu");
  if (given != 1) Refuse(command, {"--lr"}, "needs exactly one checkpoint");
  if (given == 0) {
    Refuse(command, {"--layers", "--tensors", "--worst", "--keep", "--tie"},
           "needs a checkpoint");
  } else {
    Refuse(command, {"--address", "--run"}, "does not go with a checkpoint");
  }
  const auto of_a_draw = {"--seed", "--redraw-every", "--before-step",
                          "--after-step"};
  if (given != 2) {
    Refuse(command, {"--mode"}, "needs two checkpoints");
    Refuse(command, of_a_draw, "needs two checkpoints");
  }
  if (!arguments.settings.mode) Refuse(command, of_a_draw, "needs --mode");
  Exclude(command, "--layers", {"--tensors", "--worst"});
  if (given == 1 && command.count("--lr") == 0) {
    throw CLI::ValidationError(
        "give the learning rate, as in --lr 5e-7, or a second checkpoint to "
        "compare with");
  }
}

void AddDoctor(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  CLI::App& doctor = CommandsOf(app, client)(
      "doctor", cli::Doctor,
      "Explain the alarms, or examine checkpoints or GPUs",
      "unstick doctor                       the alarms; exits with 3 if any "
      "stands\n"
      "unstick doctor CHECKPOINT --lr 5e-7  what bf16 and fp8 would do with "
      "such updates\n"
      "unstick doctor CHECKPOINT AFTER      the sticking between the two\n"
      "unstick doctor --gpu [CHECKPOINT]    whether this machine is ready; "
      "exits with 3 if not",
      CheckDoctorFlags);
  doctor
      .add_option("CHECKPOINT", arguments.checkpoint,
                  "A safetensors file or a Hugging Face folder")
      ->type_name("");
  doctor
      .add_option("AFTER", arguments.later_checkpoint,
                  "A later checkpoint of the same model")
      ->type_name("");
  AddSidecar(doctor, arguments, "Only this run (default: all)");
  doctor
      .add_option_function<std::string>(
          "--lr",
          [&](const std::string& text) { arguments.lr = LearningRate(text); },
          "The learning rate, taken as the size of an update")
      ->type_name("RATE");
  AddDetail(doctor, arguments);
  AddKeepAndTie(doctor, arguments,
                "Leave out tensors with matching names; repeatable");
  AddRounding(doctor, arguments.settings,
              "How two checkpoints would be served (default: nearest)");
  AddNumber(doctor, "--before-step", arguments.before_step,
            "The step that selects the first one's draw (default: 0)");
  AddNumber(doctor, "--after-step", arguments.after_step,
            "The step that selects the second one's (default: 1)");
  doctor.add_flag("--gpu", arguments.examine_gpus,
                  "Check the driver, the GPUs, NCCL and the network");
  AddTimeout(doctor, arguments,
             "The longest that --gpu may take (default: 55)");
  AddNumber(
      doctor, "--ranks", arguments.ranks,
      "The trainer ranks that share the checkpoint (default: the GPUs here)",
      1);
  const char* as_sidecars = "With --gpu: as the sidecars will have it";
  CLI::Option* hold = AddChoice(doctor, "--hold", "device", "host",
                                arguments.holds_on_gpu, as_sidecars);
  CLI::Option* chunk =
      AddSize(doctor, "--chunk-size", arguments.chunk_size, as_sidecars);
  // Only now, or CLI11 would read the variables for every command.
  doctor.preparse_callback([hold, chunk](size_t /*words*/) {
    hold->envname("UNSTICK_HOLD");
    chunk->envname("UNSTICK_CHUNK_SIZE");
  });
  doctor
      .add_option("--nccl", arguments.nccl,
                  "NCCL's library (default: the one that a sidecar would take)")
      ->type_name("PATH");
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

// "unstick engines add", as far as it was typed.
std::string CommandLine(const CLI::App& app) {
  const auto used = app.get_subcommands();
  return app.get_name() + (used.empty() ? "" : " " + CommandLine(*used[0]));
}

void AddClientCommands(CLI::App& app, ClientCommand& client) {
  Arguments& arguments = client.arguments;
  const auto add = CommandsOf(app, client);

  CLI::App& push = add(
      "push", cli::Push, "Publish a checkpoint as a new version",
      "A run's first push sets its seed, mode and tensors. Later ones inherit "
      "them.\n"
      "Example: unstick push ./checkpoint-7 --step 7 --keep '*.gate.weight'",
      CheckHasStep);
  AddCheckpoint(push, arguments);
  push.add_flag("--afresh", arguments.settings.afresh,
                "Replace the run's seed, mode and tensors");
  AddSidecar(push, arguments);
  AddTransport(push, arguments);
  AddTimeout(push, arguments,
             "The longest wait for the sidecar (default: 120)");

  CLI::App& pull = add("pull", cli::Pull, "Write a version's weights to disk",
                       "Example: unstick pull ./served");
  AddOutput(pull, arguments);
  AddNumber(pull, "--version", arguments.version,
            "The version (default: the current one)", 1);
  pull.add_flag("--quiet", arguments.quiet, "Print only warnings and errors");
  AddSidecar(pull, arguments);
  AddTransport(pull, arguments);
  AddTimeout(pull, arguments, "How long to wait for the version (default: 0)");

  CLI::App& round =
      add("round", cli::Round,
          "Round a checkpoint to the same bits, with no server",
          "Example: unstick round ./checkpoint-7 ./served --step 7 --seed 3",
          CheckHasStep);
  AddCheckpoint(round, arguments);
  AddOutput(round, arguments);

  CLI::App& save = *add("save", cli::Save, "", "").group("");
  AddOutput(save, arguments);
  AddNumber(save, "--step", arguments.step, "");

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
}

}  // namespace

Command ParseFlags(int argc, char** argv) {
  CLI::App app(
      "Unstick rounds fp32 master weights stochastically to bf16, and serves "
      "the\nsame bits, versioned, to trainers and inference engines.\n",
      "unstick");
  app.set_version_flag("--version", std::string("unstick ") + kRelease);
  app.require_subcommand(0, 1);
  ServiceCommand service;
  ClientCommand client;
  AddServiceCommands(app, service);
  AddClientCommands(app, client);
  AddVersionCommands(app, client);
  AddRunCommands(app, client);
  AddStats(app, client);
  AddDoctor(app, client);
  AddEngineCommands(app, client);
  app.footer("Run `unstick COMMAND --help` for a command's flags.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return Exit{app.exit(done)};
  } catch (const CLI::ParseError& error) {
    const auto used = app.get_subcommands();
    const std::string problem = used.empty() && argc > 1
                                    ? Quoted(argv[1]) + " is not a command"
                                    : Printable(error.what());
    std::fprintf(stderr, "unstick: %s (see `%s --help`)\n", problem.c_str(),
                 CommandLine(app).c_str());
    return Exit{2};
  }
  if (service.start != nullptr) return service;
  if (client.run != nullptr) return client;
  std::fputs(app.help().c_str(), stderr);
  return Exit{2};
}

}  // namespace unstick
