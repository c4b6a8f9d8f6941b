#include "tools/analyze/depth/analyze.h"

#include <algorithm>
#include <chrono>

#include "core/progress_bar.h"
#include "inference/inference.h"
#include "tools/analyze/depth/analysis_plan.h"
#include "tools/analyze/depth/folder.h"
#include "tools/analyze/windows.h"
#include "train/setup/initial_weights.h"

namespace cinch::tools::depth {
namespace {

using Clock = std::chrono::steady_clock;

// The meter counts in these, so that no total overflows.
constexpr double kMeterFlops = 1e3;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

void check_request(const AnalyzeRequest& request, const distributed::World& world) {
  if (world.size() > 1) {
    throw distributed::SharedError(kExitBadInput, "cinch analyze runs on one rank; start it without mpirun or srun");
  }
  for (const std::string& word : request.overrides) {
    if (word.starts_with("parallel") || word.starts_with("train.micro_batch") || word.starts_with("data.sequence")) {
      throw InputError("command line: {} does not apply, since one rank takes one window at a time; see --length",
                       printable(word.substr(0, word.find('='))));
    }
    if (!request.sources.empty() && (word.starts_with("data.valid=") || word.starts_with("data.split="))) {
      throw InputError("both {} and {} name the data; keep one of them", printable(request.sources.front()),
                       printable(word));
    }
  }
}

// The executor only holds the weights, so its sequence is a short one.
Subject load(inference::Inference& model, bool documents) {
  constexpr int64_t kShortSequence = 16;
  model.load({.sequence = kShortSequence, .documents = documents});
  const parallel::Plan& plan = model.plan();
  Subject subject{plan.model, model.stored().tensors(), plan.execution, model.backend()};
  subject.execution.recompute = model::Recompute::None;
  for (const parallel::Block& block : plan.blocks) {
    if (block.box.rows.begin > 0) continue;
    subject.weights[plan.parameters[block.parameter].shape.name] =
        model.executor().block(block, parallel::kWeights).data;
  }
  return subject;
}

// Reading every window also finds any bad token before the work begins.
int64_t count_targets(const Analysis& analysis, Windows& windows) {
  int64_t count = 0;
  for (const int64_t start : windows.starts(analysis.windows, analysis.length)) {
    const std::span<const int32_t> targets = windows.read(start, analysis.length).targets;
    count += analysis.length - std::count(targets.begin(), targets.end(), device::kMasked);
  }
  return count;
}

// In FLOP/s. The first pass pays for memory and kernels.
double trial_speed(const Subject& subject, Windows& windows, int64_t length) {
  double flops = 0;
  Runner runner(subject, length, [&](double more) { flops += more; });
  Walk walk(runner);
  double speed = 0;
  for (int pass = 0; pass < 2; ++pass) {
    flops = 0;
    const Clock::time_point start = Clock::now();
    walk.start(windows.read(windows.starts(1, length).front(), length));
    walk.pass_rest();
    if (!std::isfinite(walk.summed_loss())) {
      throw RunError("the model's loss is not finite; if its run diverged, name an earlier checkpoint");
    }
    speed = flops / seconds_since(start);
  }
  return speed;
}

Figures carry_out(const Analysis& analysis, const Subject& subject, Windows& windows, int64_t targets,
                  ProgressBar& progress) {
  const std::vector<int64_t> starts = windows.starts(analysis.windows, analysis.length);
  Runner runner(subject, analysis.length, [&](double flops) { progress.add(std::llround(flops / kMeterFlops)); });
  const auto window = [&](int64_t index) { return windows.read(starts[index], analysis.length); };
  return analysis.run({runner, analysis.windows, targets, window, analysis.threshold.value_or(0)});
}

}  // namespace

std::string analyze(const AnalyzeRequest& request, distributed::World& world, std::FILE* log) {
  check_request(request, world);
  inference::Inference model(request.run, request.overrides, world);
  const inference::StoredModel& stored = model.stored();
  Windows windows(model, request);
  const std::vector<Analysis> analyses =
      choose_analyses(request, stored.model(), stored.sequence(), windows.most_tokens());
  std::vector<int64_t> targets;
  targets.reserve(analyses.size());
  for (const Analysis& analysis : analyses) {
    train::check_within_window(stored.model_keys(), "--length", analysis.length);
    targets.push_back(count_targets(analysis, windows));
  }
  std::optional<FindingsFolder> folder;
  if (!request.dry_run) folder.emplace(request, stored.step());

  const Subject subject = load(model, windows.has_documents());
  const double speed = trial_speed(subject, windows, analyses.back().length);
  if (folder) folder->create();
  Findings findings{request.run,
                    stored.step(),
                    stored.model(),
                    windows.name(),
                    request.seed,
                    model.settings().loop.device,
                    device::precision_name(subject.execution.dtype)};
  double total = 0;
  for (const Analysis& analysis : analyses) total += flops_of(analysis, stored.model());
  fmt::print(log, "analysing on {} in {}: {}, about {} at the {} of a trial pass\n", findings.device,
             findings.precision, with_prefix(total, "FLOP"), as_duration(total / speed), with_prefix(speed, "FLOP/s"));

  ProgressBar progress(log, "computed", std::llround(std::clamp(total / kMeterFlops, 1.0, 1e18)),
                       [](int64_t count) { return with_prefix(static_cast<double>(count) * kMeterFlops, "FLOP"); });
  for (size_t i = 0; i < analyses.size(); ++i) {
    const Analysis& analysis = analyses[i];
    const double flops = flops_of(analysis, stored.model());
    findings.all.push_back(
        {analysis.name, analysis.length, windows.starts(analysis.windows, analysis.length), flops, flops / speed});
    if (!folder) continue;
    const Clock::time_point start = Clock::now();
    findings.all.back().figures = carry_out(analysis, subject, windows, targets[i], progress);
    findings.all.back().seconds = seconds_since(start);
    folder->write(findings);
  }
  if (request.json) return findings_json(findings);
  return findings_text(findings) + (folder ? fmt::format("wrote {}\n", folder->path().string()) : "");
}

}  // namespace cinch::tools::depth
