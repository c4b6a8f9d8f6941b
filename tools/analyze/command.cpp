#include "tools/analyze/command.h"

#include <cctype>
#include <charconv>

#include "core/output.h"
#include "core/text.h"
#include "io/file/files.h"
#include "train/setup/config_file.h"

namespace cinch::tools {
namespace {

constexpr int kMostCount = 65'536;

// A folder is always a stored model.
bool names_settings(const std::string& word) {
  if (io::is_folder(word)) return false;
  if (io::is_present(expand_home(word)) || word.ends_with(".yaml") || word.ends_with(".yml")) return true;
  std::string name = word;
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return word.find('/') == std::string::npos && io::is_present(train::presets_folder() / (name + ".yaml"));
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

void check_flags(const AnalyzeArguments& arguments, const depth::AnalyzeRequest& common, bool of_settings) {
  const criticality::Request& own = arguments.criticality;
  const auto refuse = [&](std::initializer_list<const char*> flags, const std::string& reason) {
    for (const char* flag : flags) {
      if (arguments.given.contains(flag)) throw InputError("{} {}", flag, reason);
    }
  };
  if (!of_settings)
    refuse({"--tune", "--coordinates"}, "takes settings, such as a run's config.yaml, and not a folder");
  if (!of_settings && !own.measure) return refuse({"--draws"}, "goes with --measure");
  refuse({"--only", "--threshold", "--dry-run"}, of_settings ? "is for the analyses of a trained model; name its run"
                                                             : "is for the analyses of depth, and not for --measure");
  if (arguments.given.contains("--tune") && own.tune.empty()) throw InputError("--tune needs the name of a file");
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

std::string analyze(const AnalyzeArguments& arguments, const depth::AnalyzeRequest& common, distributed::World& world) {
  if (world.size() > 1) {
    throw distributed::SharedError(kExitBadInput, "cinch analyze runs on one rank; start it without mpirun or srun");
  }
  const bool of_settings = names_settings(common.run);
  check_flags(arguments, common, of_settings);
  if (!of_settings && !arguments.criticality.measure) return depth::analyze(common, world, stderr);
  criticality::Request request = arguments.criticality;
  request.common = common;
  request.windows = one_count("--windows", common.windows);
  request.length = one_count("--length", common.lengths);
  return of_settings ? criticality::analyze_settings(request, train::load_run_config({common.run, common.overrides}),
                                                     world, stderr)
                     : criticality::analyze_stored(request, world, stderr);
}

}  // namespace

void analyze_command(const AnalyzeArguments& arguments, distributed::World& world) {
  depth::AnalyzeRequest request = arguments.request;
  for (const std::string& word : arguments.words) {
    // A path may hold '=', as in split=test/part.bin.
    const bool has_key = word.find('=') < word.find('/') && !io::is_present(word);
    (has_key ? request.overrides : request.sources).push_back(word);
  }
  print(analyze(arguments, request, world), "the results");
}

}  // namespace cinch::tools
