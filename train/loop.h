#pragma once

#include <cstdio>

#include "distributed/monitor/monitor.h"
#include "train/setup/job.h"

namespace cinch::train {

// Takes a job's steps, and returns its exit status. Collective. `start` is when its budget of time began.
int run_loop(Job& job, distributed::Monitor& monitor, Clock::time_point start, std::FILE* file);

}  // namespace cinch::train
