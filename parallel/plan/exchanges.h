#pragma once

#include <vector>

#include "parallel/plan/plan.h"

namespace cinch::parallel {

struct Exchange {
  distributed::Collective collective;
  device::Tensor shape;  // Empty for an all-to-all.
};

// The first of each kind and size that the rank's programs post. If all ranks wait for each in turn, all finish.
std::vector<Exchange> list_exchanges(const Plan& plan, int rank);

}  // namespace cinch::parallel
