#pragma once

#include <optional>

#include "tools/analyze/command.h"
#include "tools/analyze/depth/analyses.h"

// Which analyses run, on how much, and at what cost.
namespace cinch::tools::depth {

// What a model has, and what one token costs it in a window of some length.
struct ModelCosts {
  ModelCosts(const model::ModelSettings& settings, int64_t length);

  const model::ModelSettings& model;
  std::vector<double> flops_from;  // Of the layers from each cut on.
  double head_flops = 0;
  double state_bytes = 0;  // Of all depth states.
  bool weighs_sources = false;
  bool mixes_streams = false;
};

struct Cost {
  double flops = 0;
  double host_bytes = 0;
};

struct Analysis {
  const char* name;
  io::Json (*run)(const Experiment& experiment);
  Cost (*cost)(const ModelCosts& costs);  // Per token.
  int64_t windows;
  int64_t length;
  std::optional<double> threshold;
  bool ModelCosts::*needs = nullptr;
  double flops = 0;  // In all, once it is chosen.
};

// The analyses that the request asks for, with its numbers. No default length exceeds `sequence` or `most_tokens`.
std::vector<Analysis> choose_analyses(const AnalyzeRequest& request, const model::ModelSettings& model,
                                      int64_t sequence, int64_t most_tokens);

}  // namespace cinch::tools::depth
