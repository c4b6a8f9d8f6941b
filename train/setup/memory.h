#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "device/backend.h"
#include "distributed/world.h"
#include "train/settings.h"

namespace cinch::train {

// The memory that a rank draws on: its card's, or its machine's. Ranks with equal names share it.
struct MemoryPool {
  std::string name;
  int64_t free_bytes = 0;
};

// Every rank's. Collective.
std::vector<MemoryPool> gather_pools(const device::Backend& backend, distributed::World& world);

// What each rank's tensors may take, so that no pool runs out beside the libraries.
int64_t fair_share(const RunSettings& run, const parallel::Layout& layout, const std::vector<MemoryPool>& pools);

bool fits(const RunSettings& run, const parallel::Plan& plan, const std::vector<int64_t>& rank_bytes,
          const std::vector<MemoryPool>& pools);

// Refuses a run that does not fit, and names a change that would. The run's settings must hold the plan's layout.
void check_memory(const RunSettings& run, const parallel::Plan& plan, const std::vector<int64_t>& rank_bytes,
                  const std::vector<MemoryPool>& pools);

}  // namespace cinch::train
