#include "tools/analyze/command.h"

#include <boost/algorithm/string/case_conv.hpp>

#include "core/output.h"
#include "core/text.h"
#include "io/file/files.h"
#include "train/setup/config_file.h"

namespace cinch::tools {
namespace {

// A folder is always a stored model.
bool names_settings(const std::string& word) {
  if (io::is_folder(word)) return false;
  if (io::is_present(expand_home(word)) || word.ends_with(".yaml") || word.ends_with(".yml")) return true;
  const std::string name = boost::to_lower_copy(word);
  return word.find('/') == std::string::npos && io::is_present(train::presets_folder() / (name + ".yaml"));
}

void check_flags(const AnalyzeRequest& request, bool of_settings) {
  const auto refuse = [&](std::initializer_list<const char*> flags, const std::string& reason) {
    for (const char* flag : flags) {
      if (request.given.contains(flag)) throw InputError("{} {}", flag, reason);
    }
  };
  if (!of_settings)
    refuse({"--tune", "--coordinates"}, "takes settings, such as a run's config.yaml, and not a folder");
  if (!of_settings && !request.measure) return refuse({"--draws"}, "goes with --measure");
  refuse({"--only", "--threshold", "--dry-run"}, of_settings ? "is for the analyses of a trained model; name its run"
                                                             : "is for the analyses of depth, and not for --measure");
  if (request.given.contains("--tune") && request.tune.empty()) throw InputError("--tune needs the name of a file");
  if (!(request.added >= 1e-6 && request.added <= 1e6))
    throw InputError("--added {}: give a number from 1e-6 to 1e6", request.added);
  if (!of_settings) return;
  refuse({"--tokenizer"}, "is for a trained model; with settings, set data.tokenizer");
  if (request.runs_trials()) return;
  const std::string reason = "goes with --measure, --tune or --coordinates";
  refuse({"--draws", "--windows", "--length", "--seed"}, reason);
  if (!request.sources.empty())
    throw InputError("{} is not key=value, and data {}", printable(request.sources[0]), reason);
}

std::string analyze(const AnalyzeRequest& request, distributed::World& world) {
  if (world.size() > 1) {
    throw distributed::SharedError(kExitBadInput, "cinch analyze runs on one rank; start it without mpirun or srun");
  }
  const bool of_settings = names_settings(request.run);
  check_flags(request, of_settings);
  if (!of_settings) return (request.measure ? criticality::analyze_stored : depth::analyze)(request, world);
  return criticality::analyze_settings(request, train::load_run_config({request.run, request.overrides}), world);
}

}  // namespace

void analyze_command(AnalyzeRequest request, distributed::World& world) {
  for (const std::string& word : request.words) {
    // A path may hold '=', as in split=test/part.bin.
    const bool has_key = word.find('=') < word.find('/') && !io::is_present(word);
    (has_key ? request.overrides : request.sources).push_back(word);
  }
  print(analyze(request, world), "the results");
}

}  // namespace cinch::tools
