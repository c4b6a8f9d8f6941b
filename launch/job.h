#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <filesystem>
#include <optional>
#include "launch/job_template.h"
#include "train/setup/config_file.h"
#include "train/setup/settings.h"

// `cinch job`: a script that runs `cinch train` on a cluster until the run is done.
namespace cinch::launch {

// A zero, or empty text, means that the flag was not given.
struct JobRequest {
  train::ConfigSource config;
  std::optional<Scheduler> scheduler;
  std::string script, own_template;

  int nodes = 1;
  int min_nodes = 0;
  int gpus = 0, tasks = 0;  // Per node.
  int gibibytes = 0;        // Per node.
  int cores = 0;            // Per task.
  int64_t seconds = 0;
  std::string gpu;  // To plan for. The job itself finds out what it has.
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

// Its parts, which a sweep puts together for many runs.

void check_script_file(const JobRequest& job);
// Fills the job's own template, or else the one of this name, and writes or prints the script.
void write_job_script(const JobRequest& job, const TemplateValues& values, const std::string& usual_template);

// job_values.cpp

struct CheckedJob {
  TemplateValues values;  // What the flags and settings put into a template.
  std::string forecast;
};
// Refuses a job that would fail once its wait in the queue is over.
CheckedJob check_job(const JobRequest& job);
void check_job_flags(const JobRequest& job);
void check_grace(const JobRequest& job, const SettingsNode& tree, double seconds);
// Always spelled out, so that a node whose GPUs are broken fails rather than trains on its CPUs.
train::DeviceKind device_of(const JobRequest& job, const SettingsNode& tree);
int cores_of(const JobRequest& job, int threads);
// By default, the one that scripts/install has put beside cinch, if the site had no MPI.
std::vector<std::string> mpirun_words(const JobRequest& job);
// All placeholders but those of the settings. Without --mem, a job that `shares_nodes` gets the site's usual memory.
TemplateValues site_values(const JobRequest& job, const std::filesystem::path& output, int cores, bool shares_nodes);
// The words after CONFIG.
void add_settings(const std::vector<std::string>& words, TemplateValues& values);

// job_plan.cpp

// Refuses a run that would not fit, and names a change that would. Returns its layout and duration, as lines.
std::string check_plan(const JobRequest& job, const SettingsNode& tree, const train::RunSettings& run);
// For --min-nodes: the counts of nodes that the run can go on with, and what opens its layout for them.
void add_smaller_jobs(const JobRequest& job, const SettingsNode& tree, const train::RunSettings& run,
                      TemplateValues& values);

}  // namespace cinch::launch
