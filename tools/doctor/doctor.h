#pragma once

#include <cstdio>
#include <string>

#include "distributed/world.h"

namespace cinch::tools {

// Lists the libraries and each rank's device, times and verifies the links between the ranks, self-tests each GPU, and
// trains tiny models on all ranks against one CPU. Collective; rank 0 writes to `out`. A check that fails is a
// SharedError.
void doctor(const std::string& device, distributed::World& world, std::FILE* out);

}  // namespace cinch::tools
