#pragma once

#include <string>
#include <vector>

#include "train/setup/job.h"

namespace cinch::train {

// What the log says of a job before its first step. On rank 0.
std::vector<std::string> startup_log(const Job& job);

}  // namespace cinch::train
