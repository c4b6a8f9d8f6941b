#include "cli/checkpoints.h"

#include <CLI/CLI.hpp>
#include <cstdio>
#include <map>

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "io/checkpoint/checkpoint.h"
#include "parallel/plan/layout.h"
#include "tools/checkpoint/inspect.h"
#include "tools/checkpoint/reshard.h"

namespace cinch::launch {
namespace {

template <typename Path>
void add_run(CLI::App& command, Path& run) {
  command.add_option("RUN", run, "A run's folder, or one of its checkpoints")->required()->type_name("");
}

void prepare_to_write(const std::string& new_run) {
  // As when NEW_RUN is forgotten, and the first override takes its place.
  if (new_run.find('=') != std::string::npos && new_run.find('=') < new_run.find('/')) {
    throw InputError("NEW_RUN comes before the overrides; for a folder of that name, write ./{}", printable(new_run));
  }
  let_writes_fail();
}

// They apply in the order in which they were typed.
void declare_operations(CLI::App& command, std::vector<tools::grow::Operation>& operations) {
  std::map<const CLI::Option*, tools::grow::Spelling> declared;
  for (const tools::grow::Spelling& spelling : tools::grow::spellings()) {
    CLI::Option* option = *spelling.form == '\0' ? command.add_flag(spelling.flag)->disable_flag_override()
                                                 : command.add_option(spelling.flag)->type_name(spelling.form);
    option->description(spelling.help)->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->group("Operations");
    declared[option] = spelling;
  }
  command.callback([&command, &operations, declared] {
    std::map<const CLI::Option*, size_t> seen;
    for (const CLI::Option* option : command.parse_order()) {
      const auto found = declared.find(option);
      if (found == declared.end()) continue;
      operations.push_back(
          {found->second.kind, *found->second.form == '\0' ? "" : option->results().at(seen[option]++)});
    }
  });
}

}  // namespace

void declare_reshard(CLI::App& app, ReshardArguments& arguments) {
  CLI::App* command =
      app.add_subcommand("reshard", "Rewrite a checkpoint for another layout, as a new run; it needs no data or GPU");
  add_run(*command, arguments.run);
  command->add_option("NEW_RUN", arguments.new_run, "The folder to write")->required()->type_name("");
  command->add_option("OVERRIDES", arguments.overrides, "key=value, such as parallel.tensor=2; not the recipe")
      ->type_name("");
  command->add_option("--ranks,--gpus", arguments.ranks, "The ranks that will resume it (default: 1, for one shard)")
      ->check(CLI::Range(1, parallel::kMaxRanks));
}

void declare_grow(CLI::App& app, GrowArguments& arguments) {
  tools::grow::GrowRequest& request = arguments.request;
  CLI::App* command =
      app.add_subcommand("grow", "Glue, split, append or clone layers and channels, as a new run that carries on");
  add_run(*command, request.run);
  command->add_option("NEW_RUN", request.new_run, "The folder to write")->required()->type_name("");
  command->add_option("OVERRIDES", request.overrides, "key=value, such as train.steps=2000; not the recipe")
      ->type_name("");
  declare_operations(*command, request.operations);
  command
      ->add_option("--noise", request.noise, "Parts clones, over a tensor's RMS (default: 0.1); with 0 they stay equal")
      ->type_name("X");
  command->add_option("--data", request.data, "Measure the loss on this file (default: the run's data)")
      ->allow_extra_args(false)
      ->type_name("FILE");
  command->add_option("--tokens", request.tokens, "Measure it on so many tokens (default: 4096); 0 for no loss")
      ->check(CLI::Range(0, INT32_MAX));
  command->add_option("--ranks,--gpus", request.ranks, "Write a shard for each of so many ranks (default: 1)")
      ->check(CLI::Range(1, parallel::kMaxRanks));
  command->add_flag("--json", arguments.json, "Print one JSON value");
  command->footer("LAYERS counts from 0, and is like 3, 0,2, 4-7, last or all. Operations apply in order.");
}

void declare_inspect(CLI::App& app, InspectArguments& arguments) {
  CLI::App* command = app.add_subcommand("inspect", "List a checkpoint's step, layout and tensors, and verify it");
  add_run(*command, arguments.run);
  command->add_flag("--json", arguments.json, "Print one JSON value");
  command->add_flag("--no-verify", arguments.no_verify, "Read only the manifest");
}

int reshard_command(const ReshardArguments& arguments) {
  prepare_to_write(arguments.new_run);
  tools::reshard({arguments.run, arguments.new_run, arguments.ranks, arguments.overrides}, stderr);
  return 0;
}

int grow_command(const GrowArguments& arguments) {
  prepare_to_write(arguments.request.new_run);
  const tools::grow::GrowResult result = tools::grow::grow(arguments.request, stderr);
  print(arguments.json ? result_json(result) : result_text(result), "the results");
  return 0;
}

int inspect_command(const InspectArguments& arguments) {
  const tools::Inspection found = tools::inspect(arguments.run, !arguments.no_verify, stderr);
  print(arguments.json ? tools::inspection_json(found) : tools::inspection_text(found), "the listing");
  if (found.damage.empty()) return 0;
  const std::string more = found.damage.size() > 1 ? fmt::format(", and {} more", found.damage.size() - 1) : "";
  throw InputError("cannot load the checkpoint {}: {}{}. {}", found.checkpoint.string(), found.damage.front(), more,
                   io::way_out_of_damage(found.checkpoint));
}

}  // namespace cinch::launch
