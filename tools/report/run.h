#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/settings_tree.h"
#include "io/file/files.h"

// What a report knows of its runs.
namespace cinch::tools {

inline constexpr std::string_view kSetPrefix = "valid_loss/";
inline constexpr std::string_view kTaskPrefix = "task/";

struct Curve {
  std::vector<int64_t> steps;  // Rising, and never empty.
  std::vector<double> values;  // NaN where the log has null.
};

struct Run {
  io::fs::path folder;
  std::string name;
  SettingsNode settings;
  double parameters = 0;
  double flops_per_token = 0;
  std::vector<double> widths;
  // By their keys in the metrics. "seconds" sums the steps' times.
  std::map<std::string, Curve> curves;
  // By kind, and then by layer, "embedding" or "head".
  std::map<std::string, std::map<std::string, Curve>> norms;
  int64_t first_step = 0, last_step = 0;  // Zero if it has logged none.
  double peak_memory_bytes = 0;
  std::optional<size_t> trunk, twin;  // Among the report's runs.
  bool validates_as_trunk = false;

  // NaN without that curve.
  double latest(const std::string& key) const;
  // On one line, and empty if it is not set. A section with a `kind` gives that.
  std::string setting(const std::string& key) const;
};

std::vector<Run> read_runs(const std::vector<io::fs::path>& folders);

// The keys on which runs are compared, each with a value of its own.
const std::vector<std::string>& compared_keys();

// The parts of the page on runs, as HTML.
std::string summary_table(const std::vector<Run>& runs);
std::string score_tables(const std::vector<Run>& runs);
std::string settings_table(const std::vector<Run>& runs);
std::string interactive_curves(const std::vector<Run>& runs);

}  // namespace cinch::tools
