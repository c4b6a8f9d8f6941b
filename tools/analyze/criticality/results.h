#pragma once

#include <optional>

#include "tools/analyze/criticality/coordinates.h"
#include "tools/analyze/criticality/predict.h"
#include "tools/analyze/criticality/tune.h"

namespace cinch::tools::criticality {

struct Findings {
  // What the measurements and checks were taken on.
  struct Method {
    bool is_stored = false;  // The weights, rather than drawn.
    int64_t draws = 0;
    std::string data, device;
    uint64_t seed = 0;
  };

  std::string path;
  std::optional<int64_t> step;
  train::RunSettings run;
  Stack stack;
  std::vector<Prediction> predicted;
  std::optional<Method> method;
  std::vector<Measurement> measured;  // Or none.
  std::optional<Tuning> tuning;
  std::string tuned_file;
  std::vector<CoordinateCheck> checks;
};

// Each names a layer and a setting. They go by the measurements, or without any by the predictions.
std::vector<std::string> warnings_of(const Findings& findings);
// What has no prediction, and why.
std::vector<std::string> notes_of(const Findings& findings);

std::string findings_json(const Findings& findings);

}  // namespace cinch::tools::criticality
