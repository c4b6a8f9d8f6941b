#include <map>

#include "cli/command.h"
#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "tools/checkpoint/average.h"
#include "tools/checkpoint/inspect.h"
#include "tools/checkpoint/reshard.h"
#include "tools/grow/grow.h"

namespace cinch::cli {
namespace {

constexpr const char* kCheckpointHelp = "A run's folder, or one of its checkpoints";

void prepare_to_write(const std::string& new_run) {
  // As when NEW_RUN is forgotten, and the first override takes its place.
  if (new_run.find('=') != std::string::npos && new_run.find('=') < new_run.find('/')) {
    throw InputError("NEW_RUN comes before the overrides; for a folder of that name, write ./{}", printable(new_run));
  }
  let_writes_fail();
}

// They apply in the order in which they were typed.
void declare_operations(CLI::App& command, std::vector<tools::grow::Operation>& operations) {
  std::map<const CLI::Option*, tools::grow::Operator> declared;
  for (const tools::grow::Operator& kind : tools::grow::operators()) {
    CLI::Option* option = *kind.form == '\0' ? command.add_flag(kind.flag)->disable_flag_override()
                                             : command.add_option(kind.flag)->type_name(kind.form);
    option->description(kind.help)->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->group("Operations");
    declared[option] = kind;
  }
  command.callback([&command, &operations, declared] {
    std::map<const CLI::Option*, size_t> seen;
    for (const CLI::Option* option : command.parse_order()) {
      const auto found = declared.find(option);
      if (found == declared.end()) continue;
      operations.push_back({found->second, *found->second.form == '\0' ? "" : option->results().at(seen[option]++)});
    }
  });
}

}  // namespace

Command declare_reshard(CLI::App& app) {
  const auto request = std::make_shared<tools::ReshardRequest>();
  CLI::App& command =
      *app.add_subcommand("reshard", "Rewrite a checkpoint for another layout, as a new run; it needs no data or GPU");
  add_positional(command, "RUN", request->run, kCheckpointHelp)->required();
  add_positional(command, "NEW_RUN", request->new_run, "The folder to write")->required();
  command.add_option("OVERRIDES", request->overrides, "key=value, such as parallel.tensor=2; not the recipe")
      ->type_name("");
  add_ranks(command, "--ranks,--gpus", request->ranks, "The ranks that will resume it (default: 1, for one shard)");
  const auto run = [](const tools::ReshardRequest& parsed) {
    prepare_to_write(parsed.new_run);
    tools::reshard(parsed, stderr);
  };
  return as_one_task(command, request, run, &tools::ReshardRequest::new_run);
}

Command declare_grow(CLI::App& app) {
  const auto request = std::make_shared<tools::grow::GrowRequest>();
  CLI::App& command =
      *app.add_subcommand("grow", "Glue, split, append or clone layers and channels, as a new run that carries on");
  add_positional(command, "RUN", request->run, kCheckpointHelp)->required();
  add_positional(command, "NEW_RUN", request->new_run, "The folder to write")->required();
  command.add_option("OVERRIDES", request->overrides, "key=value, such as train.steps=2000; not the recipe")
      ->type_name("");
  declare_operations(command, request->operations);
  command
      .add_option("--noise", request->noise, "Parts clones, over a tensor's RMS (default: 0.1); with 0 they stay equal")
      ->type_name("X");
  command.add_option("--data", request->data, "Measure the loss on this file (default: the run's data)")
      ->allow_extra_args(false)
      ->type_name("FILE");
  command.add_option("--tokens", request->tokens, "Measure it on so many tokens (default: 4096); 0 for no loss")
      ->check(CLI::Range(0, INT32_MAX));
  add_ranks(command, "--ranks,--gpus", request->ranks, "Write a shard for each of so many ranks (default: 1)");
  add_json(command, request->json);
  command.footer("LAYERS counts from 0, and is like 3, 0,2, 4-7, last or all. Operations apply in order.");
  const auto run = [](const tools::grow::GrowRequest& parsed) {
    prepare_to_write(parsed.new_run);
    tools::grow::grow_command(parsed);
  };
  return as_one_task(command, request, run, &tools::grow::GrowRequest::new_run);
}

Command declare_average(CLI::App& app) {
  const auto request = std::make_shared<tools::AverageRequest>();
  CLI::App& command = *app.add_subcommand("average", "Average checkpoints, into a model for eval, generate and export");
  add_positional(command, "MODELS", request->sources, "Runs' folders, checkpoints or imported models")->required();
  command.add_option("-o,--output", request->output, "A new folder")->required()->type_name("FOLDER");
  command.add_option("--last", request->last, "Take so many of each run's newest checkpoints (default: 1)")
      ->check(CLI::Range(1, 1 << 10));
  command.add_option("--weights", request->weights, "One for each model, oldest first, as 1,2,3 (default: equal)")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("LIST");
  return as_one_task(command, request, tools::average_command, &tools::AverageRequest::output);
}

Command declare_inspect(CLI::App& app) {
  const auto request = std::make_shared<tools::InspectRequest>();
  CLI::App& command = *app.add_subcommand("inspect", "List a checkpoint's step, layout and tensors, and verify it");
  add_positional(command, "RUN", request->run, kCheckpointHelp)->required();
  add_json(command, request->json);
  command.add_flag("--no-verify", request->no_verify, "Read only the manifest");
  return as_one_task(command, request, tools::inspect_command);
}

}  // namespace cinch::cli
