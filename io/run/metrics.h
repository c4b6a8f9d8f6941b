#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "io/file/files.h"
#include "io/run/events.h"

namespace cinch::io {

// Over a step's tokens, on all replicas.
struct ExpertMetrics {
  double aux_loss = 0;
  double router_entropy = 0;               // In nats; the mean over tokens and layers.
  double imbalance = 0;                    // The largest load of any layer, over the mean.
  int64_t unused = 0;                      // Experts, of all layers, that got no token.
  std::vector<std::vector<int64_t>> load;  // Tokens, by layer and expert.
};

using NamedValues = std::vector<std::pair<std::string, double>>;

struct StepMetrics {
  int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  int64_t tokens = 0;
  double step_seconds = 0;
  double tokens_per_second = 0;
  double flops_per_second = 0;
  std::optional<double> mfu;  // On GPUs of a known peak.
  int64_t peak_memory_bytes = 0;
  int64_t tensor_memory_bytes = 0;
  int64_t targets = 0;  // Those of this step that count.
  bool skipped = false;
  bool valid_cut = false;  // Its validation was abandoned.
  std::optional<double> valid_loss;
  NamedValues set_losses;  // By validation set, if there are several.
  NamedValues tasks;       // By "NAME/FIGURE".
  NamedValues norms;       // By key.
  std::optional<ExpertMetrics> experts;
};

// Visits the whole lines of a metrics.jsonl from a byte on, and returns where the last one ends. It skips a stray line,
// and one for which `visit` throws a JSON exception. An absent file has none.
using VisitStep = std::function<void(int64_t step, const nlohmann::ordered_json& line)>;
int64_t read_metrics(const fs::path& path, int64_t offset, int64_t last_step, const VisitStep& visit);

void copy_metrics(const fs::path& from, const fs::path& to, int64_t last_step);

// Whether the line of `step` says that its validation was abandoned.
bool is_validation_cut(const fs::path& path, int64_t step);
// Gives that line, which must be the last, the result of validating again. The next MetricsLog adds its event.
void complete_validation(const fs::path& path, const StepMetrics& validated);

// metrics.jsonl: one line per step, each step once. A value that is not finite is written as null. TensorBoard's files
// beside it get the same numbers, also of any earlier lines that they lack.
class MetricsLog {
 public:
  // Keeps the lines up to `step`, and drops what a run that died wrote after its last checkpoint.
  MetricsLog(const fs::path& path, int64_t step);

  void append(const StepMetrics& metrics);
  void sync() { file_.sync(); }

 private:
  OutputFile file_;
  EventLog events_;
};

}  // namespace cinch::io
