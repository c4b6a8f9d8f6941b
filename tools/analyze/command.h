#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/settings_tree.h"
#include "distributed/world.h"

// `cinch analyze`
namespace cinch::tools {

struct AnalyzeRequest {
  std::string run;                   // A stored model or, for criticality, also settings.
  std::vector<std::string> words;    // The command sorts them into the next two.
  std::vector<std::string> sources;  // Token files. Without any, the run's held-out data.
  std::vector<std::string> overrides;
  std::string tokenizer;                                  // If empty, the model's own.
  std::vector<std::string> only;                          // Names of analyses. Without any, all that apply.
  std::vector<std::string> windows, lengths, thresholds;  // Each is VALUE, for all analyses, or NAME=VALUE.
  int64_t seed = 0;
  std::string output;  // A folder. If empty, one within the run's.
  bool force = false;
  bool dry_run = false;
  bool json = false;
  std::set<std::string> given;  // The flags on the command line, by their long names.

  // Of criticality alone.
  bool measure = false;
  std::string tune;                      // A settings file to write.
  double added = 0.5;                    // G, of tuning.
  std::vector<std::string> coordinates;  // Of width, depth and both.
  int64_t steps = 3;
  std::optional<int64_t> draws;

  bool runs_trials() const { return measure || !tune.empty() || !coordinates.empty(); }
};

void analyze_command(AnalyzeRequest request, distributed::World& world);

// Its three kinds. Each writes its folder, and returns the text for standard output. `tree` has the overrides already.
namespace depth {
std::string analyze(const AnalyzeRequest& request, distributed::World& world);
}
namespace criticality {
std::string analyze_settings(const AnalyzeRequest& request, const SettingsNode& tree, distributed::World& world);
std::string analyze_stored(const AnalyzeRequest& request, distributed::World& world);
}  // namespace criticality

}  // namespace cinch::tools
