#include "cli/analyze.h"

#include <CLI/CLI.hpp>
#include <charconv>

#include "core/output.h"
#include "core/text.h"
#include "io/file/files.h"
#include "launch/commands.h"

namespace cinch::launch {
namespace {

namespace criticality = tools::criticality;

constexpr int kMostCount = 65'536;

void declare_criticality(CLI::App& command, criticality::Request& request) {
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

// A folder is always a stored model.
bool names_settings(const std::string& word) {
  if (io::is_folder(word)) return false;
  if (io::is_present(expand_home(word)) || word.ends_with(".yaml") || word.ends_with(".yml")) return true;
  std::string name = word;
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return word.find('/') == std::string::npos && io::is_present(presets_folder() / (name + ".yaml"));
}

std::optional<int64_t> one_count(const char* flag, const std::vector<std::string>& words) {
  if (words.empty()) return std::nullopt;
  const std::string text = join(words, ",");
  int64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size() || count < 1 || count > kMostCount) {
    throw InputError("{} {}: for criticality, give one whole number from 1 to {}", flag, printable(text), kMostCount);
  }
  return count;
}

void check_flags(const AnalyzeArguments& arguments, const tools::depth::AnalyzeRequest& common, bool of_settings) {
  const criticality::Request& own = arguments.criticality;
  const auto refuse = [&](std::initializer_list<const char*> flags, const std::string& reason) {
    for (const char* flag : flags) {
      if (arguments.command->count(flag) > 0) throw InputError("{} {}", flag, reason);
    }
  };
  if (!of_settings)
    refuse({"--tune", "--coordinates"}, "takes settings, such as a run's config.yaml, and not a folder");
  if (!of_settings && !own.measure) return refuse({"--draws"}, "goes with --measure");
  refuse({"--only", "--threshold", "--dry-run"}, of_settings ? "is for the analyses of a trained model; name its run"
                                                             : "is for the analyses of depth, and not for --measure");
  if (arguments.command->count("--tune") > 0 && own.tune.empty()) throw InputError("--tune needs the name of a file");
  if (!(own.added >= 1e-6 && own.added <= 1e6))
    throw InputError("--added {}: give a number from 1e-6 to 1e6", own.added);
  if (!of_settings) return;
  refuse({"--tokenizer"}, "is for a trained model; with settings, set data.tokenizer");
  if (own.measure || !own.tune.empty() || !own.coordinates.empty()) return;
  const std::string reason = "goes with --measure, --tune or --coordinates";
  refuse({"--draws", "--windows", "--length", "--seed"}, reason);
  if (!common.sources.empty())
    throw InputError("{} is not key=value, and data {}", printable(common.sources[0]), reason);
}

std::string analyze(const AnalyzeArguments& arguments, const tools::depth::AnalyzeRequest& common,
                    distributed::World& world) {
  if (world.size() > 1) {
    throw distributed::SharedError(kExitBadInput, "cinch analyze runs on one rank; start it without mpirun or srun");
  }
  const bool of_settings = names_settings(common.run);
  check_flags(arguments, common, of_settings);
  if (!of_settings && !arguments.criticality.measure) return tools::depth::analyze(common, world, stderr);
  criticality::Request request = arguments.criticality;
  request.common = common;
  request.windows = one_count("--windows", common.windows);
  request.length = one_count("--length", common.lengths);
  return of_settings ? criticality::analyze_settings(request, load({common.run, common.overrides}), world, stderr)
                     : criticality::analyze_stored(request, world, stderr);
}

}  // namespace

void declare_analyze(CLI::App& app, AnalyzeArguments& arguments) {
  tools::depth::AnalyzeRequest& request = arguments.request;
  CLI::App* command = app.add_subcommand(
      "analyze", "Measure how a model uses its depth and width, or predict and tune its initialization");
  arguments.command = command;
  command
      ->add_option("RUN", request.run,
                   "A run's folder, one of its checkpoints, an imported model, or a settings file or preset")
      ->required()
      ->type_name("");
  command
      ->add_option("WORDS", arguments.words,
                   "Token files (default: the run's held-out data), and key=value, such as device=cpu")
      ->type_name("");
  const auto add_list = [&](const char* flag, std::vector<std::string>& list, const char* type, const char* help) {
    command->add_option(flag, list, help)->delimiter(',')->allow_extra_args(false)->type_name(type);
  };
  add_list("--only", request.only, "NAME,",
           "Of angular, causal, permutation, pruning, lens, routing, mixing, entropy and units (default: all that "
           "apply)");
  add_list("--windows", request.windows, "[NAME=]N,", "How many random windows, for all analyses or for one");
  add_list("--length", request.lengths, "[NAME=]N,", "The tokens in a window, likewise");
  add_list("--threshold", request.thresholds, "NAME=X,", "Of a summary share, or of idle units");
  command->add_option("--seed", request.seed, "Chooses the windows (default: 0)")->check(CLI::Range(0, INT32_MAX));
  command->add_option("--tokenizer", request.tokenizer, "A file, a folder or `bytes` (default: the model's own)")
      ->type_name("PATH");
  command
      ->add_option("-o,--output", request.output,
                   "Where to write (default: RUN/analysis/step-N, and for settings nowhere)")
      ->type_name("FOLDER");
  command->add_flag("--force", request.force, "Replace the results in that folder");
  command->add_flag("--dry-run", request.dry_run, "Only estimate the time of each analysis");
  command->add_flag("--json", request.json, "Print the JSON rather than a summary");
  declare_criticality(*command, arguments.criticality);
}

int analyze_command(const AnalyzeArguments& arguments) {
  tools::depth::AnalyzeRequest request = arguments.request;
  for (const std::string& word : arguments.words) {
    // A path may hold '=', as in split=test/part.bin.
    const bool has_key = word.find('=') < word.find('/') && !io::is_present(word);
    (has_key ? request.overrides : request.sources).push_back(word);
  }
  return on_all_ranks([&](distributed::World& world) { print(analyze(arguments, request, world), "the results"); });
}

}  // namespace cinch::launch
