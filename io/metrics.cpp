#include "io/metrics.h"

#include <fstream>
#include <string>

#include "io/json.h"

namespace cinch::io {
namespace {

// Up to the end of the last whole line of a step no later than `step`. A stray line before that one stays.
int64_t bytes_through(const fs::path& path, int64_t step) {
  std::ifstream file(path, std::ios::binary);
  int64_t keep = 0;
  int64_t offset = 0;
  for (std::string line; std::getline(file, line) && !file.eof();) {
    offset += std::ssize(line) + 1;
    try {
      if (parse_json(line).at("step").get<int64_t>() > step) break;
      keep = offset;
    } catch (const Json::exception&) {
      continue;
    }
  }
  return keep;
}

}  // namespace

MetricsLog::MetricsLog(const fs::path& path, int64_t step) : file_(path, bytes_through(path, step)) {}

void MetricsLog::append(const StepMetrics& metrics) {
  Json line = {{"step", metrics.step},
               {"loss", metrics.loss},
               {"grad_norm", metrics.grad_norm},
               {"lr", metrics.lr},
               {"tokens", metrics.tokens},
               {"step_seconds", metrics.step_seconds},
               {"tokens_per_second", metrics.tokens_per_second},
               {"flops_per_second", metrics.flops_per_second},
               {"peak_memory_bytes", metrics.peak_memory_bytes},
               {"tensor_memory_bytes", metrics.tensor_memory_bytes}};
  if (metrics.skipped) line["skipped"] = true;
  if (metrics.valid_loss) line["valid_loss"] = *metrics.valid_loss;
  if (const std::optional<ExpertMetrics>& experts = metrics.experts) {
    line.update({{"aux_loss", experts->aux_loss},
                 {"router_entropy", experts->router_entropy},
                 {"expert_imbalance", experts->imbalance},
                 {"unused_experts", experts->unused},
                 {"expert_load", experts->load}});
  }
  file_.write(line.dump() + "\n");
}

}  // namespace cinch::io
