#pragma once

#include "launch/job.h"
#include "launch/job_template.h"

namespace cinch::launch {

// What the flags and settings put into a template. Refuses a job that would fail once its wait in the queue is over.
TemplateValues job_values(const JobArguments& job);

}  // namespace cinch::launch
