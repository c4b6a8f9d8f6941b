#include "train/introduction.h"

#include "core/text.h"
#include "parallel/view/view.h"
#include "train/mistakes.h"

namespace cinch::train {

std::vector<std::string> introduction(const Job& job, int64_t validation_sequences) {
  const LoopSettings& settings = job.run.loop;
  const io::Sequences& train = job.data->train();
  const double epochs =
      static_cast<double>(settings.steps * job.run.batch.sequences) / static_cast<double>(train.count());
  const device::DeviceInfo info = job.device.backend->info();
  const model::Execution& execution = job.plan.execution;
  std::vector<std::string> lines{
      parallel::plan_text(job.plan, job.rank_bytes),
      fmt::format("data     {}: {}, {} held out", train.file().path().string(),
                  counted(train.tokens(), train.file().layout().is_text ? "byte token" : "token"),
                  counted(validation_sequences, "sequence")),
      fmt::format("run      {}, {}, {:.{}f} epochs; in {}", counted(settings.steps, "step"),
                  counted(settings.steps * job.run.batch.tokens(), "token"), epochs, epochs < 0.1 ? 4 : 2,
                  settings.output.string()),
      fmt::format("device   {}{}: {}, {}{}\n", settings.device, job.device.reason, info.name,
                  execution.dtype == device::DType::BF16 ? "bf16" : "fp32",
                  execution.on_gpu ? "" : fmt::format(", {} per rank", counted(job.threads.count, "thread")))};
  for (const std::string& slow : info.slow_paths) lines.push_back("note: " + slow);
  if (!job.threads.advice.empty() && !execution.on_gpu) lines.push_back("warning: " + job.threads.advice);
  for (const std::string& warning : likely_mistakes(job.run, train.file())) lines.push_back("warning: " + warning);
  const Range steps{job.start.step + 1, settings.last_step() + 1};
  if (settings.trace_step > 0 && !steps.contains(settings.trace_step)) {
    lines.push_back(fmt::format("warning: log.trace = {} is not among this job's steps, {} to {}", settings.trace_step,
                                steps.begin, steps.end - 1));
  }
  return lines;
}

}  // namespace cinch::train
