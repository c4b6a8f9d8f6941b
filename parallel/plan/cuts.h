#pragma once

#include <vector>

#include "parallel/plan/cluster.h"
#include "parallel/plan/partition.h"

namespace cinch::parallel {

// Where the layout's rule of partition cuts the model.
std::vector<int> choose_cuts(const Layout& layout, const Cluster& cluster, CostCache& costs);

}  // namespace cinch::parallel
