#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/job.h"
#include "tools/sweep/sweep.h"

// `cinch sweep`
namespace cinch::tools {

struct SweepRequest {
  launch::JobRequest job;  // Without a scheduler, the runs start here.
  std::vector<std::string> axes;
  bool dry_run = false;
  bool json = false;
  std::string gpu;
  int jobs = 0;  // Zero if it was not given.
  int ranks = 1;
  // For the tasks of an array.
  std::string task;
  std::optional<int> status;

  bool is_local() const { return !job.scheduler; }
};

// Returns the exit status, or throws.
int sweep_command(const SweepRequest& request);

// check.cpp

// Reads, checks and plans every run, and looks up those that have begun. It writes nothing.
Sweep check_sweep(const SweepRequest& request);

// local.cpp

// For each run that goes at once, its CUDA_VISIBLE_DEVICES or empty text. Refuses what this machine cannot start.
std::vector<std::string> assign_gpus(const SweepRequest& request, bool on_gpus);
// Trains what is left of a sweep whose folder is ours, and returns the exit status.
int run_here(const SweepRequest& request, const std::vector<std::string>& gpus, Sweep& sweep);

// slurm.cpp

// Writes the script, and returns how many tasks it has. With none, it writes nothing.
size_t write_array(const SweepRequest& request, Sweep sweep);
// Without a status, readies the task's run and prints its folder, unless there is nothing to train. With one, records
// how the run ended and prints its state.
void serve_task(const SweepRequest& request, Sweep& sweep);

}  // namespace cinch::tools
