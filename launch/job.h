#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "train/setup/config_file.h"

// `cinch job`: a script that runs `cinch train` on a cluster until the run is done.
namespace cinch::launch {

// A zero, or empty text, means that the flag was not given.
struct JobRequest {
  train::ConfigSource config;
  std::string scheduler;  // slurm, pbs, lsf or mpirun
  std::string script, own_template;

  int nodes = 1;
  int gpus = 0, tasks = 0;  // Per node.
  int cores = 0;            // Per task.
  int64_t seconds = 0;
  std::string account, partition, name;
  std::vector<std::string> directives;

  std::string log, hostfile, site, binary;
  std::string container, mpirun = "mpirun";  // Each a command of several words.
  std::string mpi;
  int restarts = 3;
  int warning = 120;

  int tasks_per_node() const { return gpus > 0 ? gpus : tasks > 0 ? tasks : 1; }
  int64_t ranks() const { return int64_t{nodes} * tasks_per_node(); }
};

void job_command(const JobRequest& job);

}  // namespace cinch::launch
