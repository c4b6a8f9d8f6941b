#pragma once

#include <cstdio>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/grow/architecture.h"
#include "tools/grow/operation.h"

namespace cinch::tools::grow {

struct GrowRequest {
  std::filesystem::path run;  // For its newest checkpoint, or one checkpoint.
  std::filesystem::path new_run;
  std::vector<Operation> operations;
  double noise = 0.1;
  int ranks = 1;
  std::vector<std::string> overrides;
  std::vector<std::string> data;  // Files to measure the loss on, in place of the run's.
  int64_t tokens = 4096;          // To measure it on. Zero for no loss.
  bool json = false;
};

struct GrowResult {
  struct Side {
    Shape shape;
    int64_t parameters = 0;
    std::optional<double> loss;
  };

  std::filesystem::path checkpoint;  // The new one.
  int64_t step = 0;
  Side before, after;
  std::string data;
  int64_t sequences = 0;
};

// Writes a run that carries on from the checkpoint with the changed model. It needs no device, and never holds the
// whole model.
GrowResult grow(const GrowRequest& request, std::FILE* log);

std::string result_text(const GrowResult& result);
std::string result_json(const GrowResult& result);

}  // namespace cinch::tools::grow
