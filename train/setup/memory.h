#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "train/setup/device.h"

namespace cinch::train {

// The memory that a rank draws on: its GPU's, or its machine's. Ranks with equal names share it.
struct MemoryPool {
  std::string name;
  int64_t free_bytes = 0;
  int64_t unforeseen = 0;  // What NCCL was seen to take of that beyond its allowance.

  auto fields() { return std::tie(name, free_bytes, unforeseen); }
};

// Every rank's. Collective.
std::vector<MemoryPool> gather_pools(const device::Backend& backend, distributed::World& world);

bool fits(const parallel::Plan& plan, const std::vector<int64_t>& rank_bytes, const std::vector<MemoryPool>& pools);

// Refuses a run that does not fit, and names a change that would. The run's settings must hold the plan's layout.
void check_memory(const RunSettings& run, const parallel::Plan& plan, const std::vector<int64_t>& rank_bytes,
                  const std::vector<MemoryPool>& pools);

struct FittedPlan {
  parallel::Plan plan;
  std::vector<int64_t> rank_bytes;
  std::unique_ptr<distributed::Communicator> communicator;  // For the plan's executor.
};

// Collective. The best plan that fits the memory that is free once its ranks are connected, with fewer cached sequences
// if need be. A plan for training is recorded in `run`. Where none fits, that is a SharedError.
FittedPlan fit_plan(RunSettings& run, const Device& device, distributed::World& world);

}  // namespace cinch::train
