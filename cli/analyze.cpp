#include "cli/command.h"
#include "tools/analyze/command.h"

namespace cinch::cli {
namespace {

void declare_criticality(CLI::App& command, tools::AnalyzeRequest& request) {
  const auto own = [](CLI::Option* option) {
    return option->group("Criticality (of settings, or with --measure of a run)");
  };
  own(command.add_flag("--measure", request.measure, "Measure variance, susceptibilities and fluctuation by depth"));
  own(command.add_option("--draws", request.draws,
                         "Initializations, or batches of a run (default: 16, and 4 in a coordinate check)"))
      ->check(CLI::Range(1, 1'000'000))
      ->type_name("N");
  CLI::Option* tune =
      own(command.add_option("--tune", request.tune, "Tune the initial scales, and write settings with them"))
          ->type_name("FILE.yaml");
  own(command.add_option("--added", request.added, "The variance that each kind of branch is to add (default: 0.5)"))
      ->needs(tune)
      ->type_name("G");
  CLI::Option* coordinates =
      own(command.add_option("--coordinates", request.coordinates,
                             "Train a few steps at 1, 2 and 4 times the width, the depth, or both, and compare"))
          ->delimiter(',')
          ->allow_extra_args(false)
          ->check(CLI::IsMember({"width", "depth", "both"}))
          ->type_name("AXES");
  own(command.add_option("--steps", request.steps, "Of that training (default: 3)"))
      ->check(CLI::Range(1, 1000))
      ->needs(coordinates)
      ->type_name("N");
}

}  // namespace

Command declare_analyze(CLI::App& app) {
  const auto request = std::make_shared<tools::AnalyzeRequest>();
  CLI::App& command = *app.add_subcommand(
      "analyze", "Measure how a model uses its depth and width, or predict and tune its initialization");
  add_positional(command, "RUN", request->run,
                 "A run's folder, one of its checkpoints, an imported model, or a settings file or preset")
      ->required();
  add_positional(command, "WORDS", request->words,
                 "Token files (default: the run's held-out data), and key=value, such as device=cpu");
  const auto add_list = [&](const char* flag, std::vector<std::string>& list, const char* type, const char* help) {
    command.add_option(flag, list, help)->delimiter(',')->allow_extra_args(false)->type_name(type);
  };
  add_list("--only", request->only, "NAME,",
           "Of angular, causal, permutation, pruning, lens, routing, mixing, entropy and units (default: all that "
           "apply)");
  add_list("--windows", request->windows, "[NAME=]N,", "How many random windows, for all analyses or for one");
  add_list("--length", request->lengths, "[NAME=]N,", "The tokens in a window, likewise");
  add_list("--threshold", request->thresholds, "NAME=X,", "Of a summary share, or of idle units");
  command.add_option("--seed", request->seed, "Chooses the windows (default: 0)")->check(CLI::Range(0, INT32_MAX));
  command.add_option("--tokenizer", request->tokenizer, "A file, a folder or `bytes` (default: the model's own)")
      ->type_name("PATH");
  command
      .add_option("-o,--output", request->output,
                  "Where to write (default: RUN/analysis/step-N, and for settings nowhere)")
      ->type_name("FOLDER");
  command.add_flag("--force", request->force, "Replace the results in that folder");
  command.add_flag("--dry-run", request->dry_run, "Only estimate the time of each analysis");
  command.add_flag("--json", request->json, "Print the JSON rather than a summary");
  declare_criticality(command, *request);
  command.callback([&command, request] {
    for (const CLI::Option* option : command.parse_order()) request->given.insert(option->get_name());
  });
  return on_all_ranks(command, request, tools::analyze_command);
}

}  // namespace cinch::cli
