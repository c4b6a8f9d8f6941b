#include <algorithm>

#include "core/clock.h"
#include "core/progress_bar.h"
#include "inference/inference.h"
#include "tools/analyze/command.h"
#include "tools/analyze/depth/analysis_plan.h"
#include "tools/analyze/view.h"
#include "tools/analyze/windows.h"

namespace cinch::tools::depth {
namespace {

// The progress bar counts in these, so that no total overflows.
constexpr double kProgressFlops = 1e3;

void check_overrides(const AnalyzeRequest& request) {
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

LoadedModel with_runner(inference::Inference& model, int64_t length, std::function<void(double)> count) {
  const parallel::Plan& plan = model.plan();
  model::Placement placement{.execution = plan.execution, .tokens = length, .sequence = length};
  placement.execution.recompute = model::Recompute::None;
  LoadedModel loaded{plan.model, {model.backend(), placement}, std::move(count), model.stored().tensors()};
  for (const parallel::Block& block : model.executor().blocks()) {
    if (block.box.rows.begin > 0) continue;
    loaded.weights[plan.parameters[block.parameter].shape.name] = model.executor().weights(block).data;
  }
  return loaded;
}

// Reading every window also finds any bad token before the work begins.
int64_t count_targets(const Analysis& analysis, const Windows& windows) {
  int64_t count = analysis.windows * analysis.length;
  for (int64_t index = 0; index < analysis.windows; ++index) {
    count -= std::ranges::count(windows.read({index, index + 1}, analysis.length).targets, device::kMasked);
  }
  return count;
}

// In FLOP/s. The first pass pays for memory and kernels.
double trial_throughput(inference::Inference& model, const Windows& windows, int64_t length) {
  double flops = 0;
  LoadedModel loaded = with_runner(model, length, [&](double more) { flops += more; });
  ForwardPass pass(loaded);
  double throughput = 0;
  for (int trial = 0; trial < 2; ++trial) {
    flops = 0;
    const Clock::time_point start = Clock::now();
    pass.start(windows.read({0, 1}, length));
    pass.run_rest();
    if (!std::isfinite(pass.summed_loss())) {
      throw RunError("the model's loss is not finite; if its run diverged, name an earlier checkpoint");
    }
    throughput = flops / seconds_since(start);
  }
  return throughput;
}

std::string line_of(const io::Json& json) {
  return json.dump(-1, ' ', false, io::Json::error_handler_t::replace) + "\n";
}

io::Json json_header(const AnalyzeRequest& request, const inference::Inference& model, const Windows& windows) {
  const inference::StoredModel& stored = model.stored();
  const io::Json description{{"path", request.run},
                             {"step", io::or_null(stored.step())},
                             {"residual", stored.model().residual},
                             {"layers", stored.model().layers()},
                             {"width", stored.model().width},
                             {"widths", stored.model().widths},
                             {"experts", stored.model().experts}};
  return {{"format", "cinch-analysis"},
          {"version", 1},
          {"model", description},
          {"data", windows.name()},
          {"seed", request.seed},
          {"device", train::device_name(model.settings().loop.device)},
          {"precision", device::precision_name(model.plan().execution.dtype)}};
}

}  // namespace

std::string analyze(const AnalyzeRequest& request, distributed::World& world) {
  check_overrides(request);
  inference::Inference model(request.run, request.overrides, world);
  const inference::StoredModel& stored = model.stored();
  const Windows windows(model, request);
  const std::vector<Analysis> analyses =
      choose_analyses(request, stored.model(), stored.sequence(), windows.most_tokens());
  std::map<std::string, int64_t> targets;
  double total = 0;
  for (const Analysis& analysis : analyses) {
    targets[analysis.name] = count_targets(analysis, windows);
    total += analysis.flops;
  }
  std::optional<ResultsFolder> folder;
  if (!request.dry_run) folder.emplace(request, stored.step(), "analysis.json", analysis_picture_names());

  // The executor only holds the weights, so its sequence is a short one.
  model.load({.sequence = 16, .documents = windows.has_documents()});
  const double throughput = trial_throughput(model, windows, analyses.back().length);
  if (folder) folder->create();
  fmt::print(stderr, "analysing on {} in {}: {}, about {} at the {} of a trial pass\n",
             train::device_name(model.settings().loop.device), device::precision_name(model.plan().execution.dtype),
             with_prefix(total, "FLOP"), as_duration(total / throughput), with_prefix(throughput, "FLOP/s"));

  ProgressBar progress(stderr, "computed", std::llround(std::clamp(total / kProgressFlops, 1.0, 1e18)),
                       [](int64_t count) { return with_prefix(static_cast<double>(count) * kProgressFlops, "FLOP"); });
  const auto count_flops = [&](double flops) { progress.add(std::llround(flops / kProgressFlops)); };
  io::Json json = json_header(request, model, windows);
  std::string text;
  for (const Analysis& analysis : analyses) {
    io::Json& entry = json["analyses"][analysis.name];
    entry = {{"windows", analysis.windows},
             {"length", analysis.length},
             {"starts", windows.starts({0, analysis.windows}, analysis.length)},
             {"flops", analysis.flops},
             {"seconds", analysis.flops / throughput}};
    std::string summary = with_prefix(analysis.flops, "FLOP") + ", about " + as_duration(analysis.flops / throughput);
    if (folder) {
      const Clock::time_point start = Clock::now();
      LoadedModel loaded = with_runner(model, analysis.length, count_flops);
      const io::Json results =
          analysis.run({loaded, windows, analysis.windows, targets[analysis.name], analysis.threshold.value_or(0)});
      entry["seconds"] = seconds_since(start);
      entry.update(results);
      summary = summary_of(results);
      const std::string so_far = line_of(json);
      folder->write(so_far, analysis_pictures(io::parse_json(so_far)));
    }
    text += fmt::format("{:<12}{:>5} x {:<6}{}\n", analysis.name, analysis.windows, analysis.length, summary);
  }
  if (request.json) return line_of(json);
  return text + (folder ? fmt::format("wrote {}\n", folder->path().string()) : "");
}

}  // namespace cinch::tools::depth
