#pragma once

#include <chrono>
#include <cstdio>

#include "distributed/monitor/monitor.h"
#include "train/setup/job.h"

namespace cinch::train {

// Takes a job's steps, and returns its exit status. Collective. `start` is when its budget of time began.
int run_loop(Job& job, distributed::Monitor& monitor, std::chrono::steady_clock::time_point start, std::FILE* log);

}  // namespace cinch::train
