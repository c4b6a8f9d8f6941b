#pragma once

#include <cstdint>
#include <string>
#include <vector>

// `cinch average`
namespace cinch::tools {

struct AverageRequest {
  std::vector<std::string> sources;  // Runs, checkpoints or imported models.
  std::string output;
  int64_t last = 1;             // So many of each run's newest checkpoints.
  std::vector<double> weights;  // One for each model, in order, or none for equal ones.
};

// Writes the mean of the models' weights, in the form of an imported model, with the settings of the last. Its memory
// does not grow with the tensors.
void average_command(const AverageRequest& request);

}  // namespace cinch::tools
