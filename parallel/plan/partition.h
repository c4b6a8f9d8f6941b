#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace cinch::parallel {

// A chain of items to be cut into one non-empty run for each stage.
struct Chain {
  // Sums over the items before each index, as they would be on one stage.
  struct Sums {
    std::vector<double> load;
    std::vector<double> bytes;
    int pipeline_rank = 0;
  };
  // Values that an item takes from an earlier one.
  struct Flow {
    int from = 0;
    int to = 0;
    double values = 0;
  };

  std::vector<Sums> stages;
  double most_bytes = 0;  // For one stage.
  std::vector<Flow> flows;
  bool bypass = true;  // Or a flow is paid for at every cut that it crosses.
};

// Where each run but the first begins, or nothing if no cuts keep to `most_bytes`. The heaviest stage is the lightest
// possible. Among such cuts these have the least traffic, and then spread the rest most evenly.
std::optional<std::vector<int>> balanced_cuts(const Chain& chain);

// For stages that share pipeline ranks: shifts cuts for as long as that evens out the pipeline ranks' loads.
void balance_pipeline_ranks(const Chain& chain, std::vector<int>& cuts);

struct Bin {
  double load = 0;
  double per_item = 1;
  int64_t quantum = 1;
};

// Water-filling: splits `count` items so that the bins that get any are about level, and the others are fuller. Each
// gets a multiple of its quantum, and the last that gets any also the remainder. `count` is at least the quantum of any
// bin.
std::vector<int64_t> water_fill(const std::vector<Bin>& bins, int64_t count);

}  // namespace cinch::parallel
