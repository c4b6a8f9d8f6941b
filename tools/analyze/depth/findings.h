#pragma once

#include <filesystem>
#include <optional>

#include "tools/analyze/depth/analyses.h"

// What `cinch analyze` found, as JSON and as text.
namespace cinch::tools::depth {

struct Finding {
  std::string name;
  int64_t length = 0;
  std::vector<int64_t> starts;
  double flops = 0;
  double seconds = 0;  // In a dry run, an estimate.
  Figures figures;     // None in a dry run.

  // Null if there is none.
  const Figure* find(std::string_view key) const;
};

struct Findings {
  std::string path;
  std::optional<int64_t> step;
  const model::ModelSettings& model;
  std::string data;
  int64_t seed = 0;
  std::string device, precision;
  std::vector<Finding> all;
};

std::string findings_json(const Findings& findings);
// A line for each analysis.
std::string findings_text(const Findings& findings);

}  // namespace cinch::tools::depth
