#include <string>

#include "checkpoint/record.h"
#include "main/client_flags.h"
#include "main/commands.h"
#include "model/names.h"

namespace unstick {
namespace {

using cli::Arguments;

void AddTransport(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--transport", arguments.transport,
                  "Shared memory or a gRPC stream (default: auto)")
      ->check(CLI::IsMember({"auto", "shared", "stream"}).description(""))
      ->type_name("auto|shared|stream");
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

void CheckHasStep(const CLI::App& /*command*/, const Arguments& arguments) {
  if (arguments.step || HasRecord(arguments.checkpoint)) return;
  throw CLI::ValidationError(
      fmt::format("--step is required, since the checkpoint has no {}",
                  kRoundingRecordFile));
}

}  // namespace

void AddCheckpointCommands(CLI::App& app, ClientCommand& client) {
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
}

}  // namespace unstick
