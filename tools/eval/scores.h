#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "train/tasks/task_score.h"

// What `cinch eval` finds. Losses are in nats, and a figure that cannot be had is NaN.
namespace cinch::tools {

using train::LossSum;

struct SourceScore {
  std::string name;
  double weight = 0;  // Zero in a list without weights.
  LossSum sum;

  auto fields() { return std::tie(name, weight, sum); }
};

struct Scores {
  std::optional<int64_t> step;
  int64_t context = 0;
  std::vector<SourceScore> sources;
  std::vector<train::TaskScore> tasks;
};

std::string scores_text(const Scores& scores);
std::string scores_json(const Scores& scores, bool with_examples);

}  // namespace cinch::tools
