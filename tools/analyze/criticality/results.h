#pragma once

#include <optional>

#include "tools/analyze/criticality/predict.h"
#include "tools/analyze/criticality/tune.h"

namespace cinch::tools::criticality {

struct Results {
  std::string path;
  std::optional<int64_t> step;
  train::RunSettings run;
  Stack stack;
  std::vector<Prediction> predicted = predict(stack);
  io::Json method;                    // What any measurements and checks were taken on.
  std::vector<Measurement> measured;  // Or none.
  bool is_stored = false;             // The weights that were measured, rather than drawn.
  std::optional<Tuning> tuning;
  std::string tuned_file;
  std::vector<io::Json> coordinate_checks;
};

// Each names a layer and a setting. They go by the measurements, or without any by the predictions.
std::vector<std::string> warnings_of(const Results& results);
// What has no prediction, and why.
std::vector<std::string> notes_of(const Results& results);

std::string results_json(const Results& results);

}  // namespace cinch::tools::criticality
