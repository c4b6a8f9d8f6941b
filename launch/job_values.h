#pragma once

#include "launch/job.h"
#include "launch/job_template.h"

namespace cinch::launch {

// What the flags and settings put into a template. Refuses a job that would fail once its wait in the queue is over.
TemplateValues job_values(const JobRequest& job);

// Its parts, which a sweep puts together for many runs.
void check_job_flags(const JobRequest& job);
void check_grace(const JobRequest& job, const SettingsNode& tree, double seconds);
// Always spelled out, so that a node whose GPUs are broken fails rather than trains on its CPUs.
std::string device_of(const JobRequest& job, const SettingsNode& tree);
int cores_of(const JobRequest& job, int threads);
// By default, the one that scripts/install has put beside cinch, if the site had no MPI.
std::vector<std::string> mpirun_words(const JobRequest& job);
// All placeholders but those of the settings.
TemplateValues site_values(const JobRequest& job, const std::filesystem::path& output, int cores);

// job.cpp

void check_script_file(const JobRequest& job);
// Fills the job's own template, or else the one of this name, and writes or prints the script.
void write_job_script(const JobRequest& job, const TemplateValues& values, const std::string& usual_template);

}  // namespace cinch::launch
