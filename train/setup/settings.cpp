#include "train/setup/settings.h"

#include <algorithm>
#include <array>
#include <limits>
#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "core/yaml.h"
#include "model/freeze.h"
#include "model/model.h"
#include "model/residual/design.h"
#include "parallel/view/view.h"

namespace cinch::train {
namespace {

constexpr int64_t kMaxBatch = 1 << 24;
constexpr int64_t kMaxThreads = 1024;
constexpr double kMaxSeconds = 1e8;
constexpr RealLimits kMinutes{.max = kMaxSeconds / 60};
// Without a batch, a plan assumes this many micro-batches for each rank.
constexpr int64_t kAssumedMicroBatches = 8;

constexpr std::array kDeviceNames{"auto", "cpu", "cuda", "emulated"};

EarlySettings read_early(Settings& settings) {
  // `emulated` is for cinch's own tests, so a refusal does not offer it.
  const Keys devices = settings.is("device", "emulated") ? Keys{"emulated"} : Keys{"auto", "cpu", "cuda"};
  return {.output = settings.output_path("output", "runs/default"),
          .device = device_named(settings.choice("device", devices)),
          .deterministic = settings.flag("train.deterministic", false),
          .timeout = settings.real("monitor.timeout", {.min = 0.5, .max = kMaxSeconds}, 600)};
}

model::Execution read_execution(Settings& settings, const model::ModelSettings& model, DeviceKind device) {
  constexpr int64_t kLargestGpuHead = 8192;
  model::Execution execution{.on_gpu = device != DeviceKind::Cpu};
  const std::string precision = settings.choice("train.precision", {"auto", "fp32", "bf16"});
  if (precision == "bf16" || (precision == "auto" && execution.on_gpu)) execution.dtype = device::DType::BF16;
  const std::string stream = settings.choice("train.stream_precision", {"auto", "fp32", "bf16"});
  if (stream == "bf16" || (stream == "auto" && !model::needs_f32_stream(model)))
    execution.stream_dtype = execution.dtype;
  if (execution.on_gpu && std::ranges::max(model.head_sizes) > kLargestGpuHead) {
    settings.refuse(settings.has("model.head_size") ? "model.head_size" : "model.heads",
                    fmt::format("gives heads of over {} values, the limit on a GPU; use more", kLargestGpuHead));
  }
  return execution;
}

parallel::Batch read_batch(Settings& settings, int64_t sequence, std::optional<int> ranks, Purpose purpose) {
  const int64_t micro_batch =
      settings.has("train.micro_batch") ? settings.integer("train.micro_batch", {.max = kMaxBatch}) : 1;
  const int64_t assumed = micro_batch * kAssumedMicroBatches * ranks.value_or(1);
  return {sequence, settings.integer("train.batch", {.max = kMaxBatch},
                                     purpose == Purpose::Plan ? std::optional(assumed) : std::nullopt)};
}

void read_train(Settings& settings, LoopSettings& loop) {
  loop.seed = settings.integer("train.seed", {.min = 0, .max = std::numeric_limits<int64_t>::max()}, 0);
  loop.valid_every = settings.integer("train.valid_every", {.min = 0}, 500);
  if (settings.has("train.valid_sequences")) loop.valid_sequences = settings.integer("train.valid_sequences", {});
  if (settings.has("train.stop_after")) loop.stop_after = settings.integer("train.stop_after", {});
  if (settings.has("train.stop_after_minutes"))
    loop.budget_seconds = 60 * settings.real("train.stop_after_minutes", kMinutes);
  loop.resume_from = settings.input_path("train.resume_from");
  loop.max_skipped = settings.integer("train.max_skipped", {.min = 0}, 4);
}

void apply_tensor_rules(const Settings& settings, RunSettings& run) {
  const optim::TensorRules& rules = run.optimizer.tensors;
  if (!rules.empty()) rules.check(settings, model::tensors_of(run.model));
  if (rules.freeze.empty()) return;
  run.model.frozen = std::make_shared<const std::set<std::string>>(
      model::frozen_weights(run.model, [&](const Parameter& parameter) { return run.optimizer.freezes(parameter); }));
}

void read_job(Settings& settings, LoopSettings& loop) {
  loop.checkpoint_every = settings.integer("checkpoint.every", {.min = 0}, 1000);
  loop.checkpoint_keep = settings.integer_or("all", "checkpoint.keep", {}, 3).value_or(0);
  if (settings.has("checkpoint.keep_every"))
    loop.checkpoint_keep_every = settings.integer("checkpoint.keep_every", {.min = 0});
  loop.checkpoint_seconds = 60 * settings.real("checkpoint.minutes", kMinutes, 20);
  loop.checkpoint_background = settings.flag("checkpoint.background", true);
  loop.grace_seconds = settings.real("monitor.grace", {.max = kMaxSeconds}, 30);
  loop.log_every = settings.integer("log.every", {.min = 0}, 0);
  loop.norms_every = settings.integer("log.norms", {.min = 0}, 0);
  const std::string progress = settings.choice("log.progress", {"auto", "bar", "lines"});
  if (progress != "auto") loop.progress = progress == "bar" ? ProgressMode::Bar : ProgressMode::Lines;
  loop.profile = settings.flag("log.profile", false);
  if (settings.has("log.trace")) loop.trace_step = settings.integer("log.trace", {});
  static_cast<EarlySettings&>(loop) = read_early(settings);
  if (loop.device == DeviceKind::Auto) loop.device = DeviceKind::Cpu;
  if (loop.profile && loop.device == DeviceKind::Cpu) {
    settings.refuse("log.profile", "times the ops of a GPU; on the CPU, use a profiler such as perf");
  }
  loop.threads = static_cast<int>(settings.integer_or("auto", "threads", {.max = kMaxThreads}).value_or(0));
}

optim::OptimizerSettings read_optimizer(Settings& settings, const model::Scaling& scaling) {
  const bool is_sliding = scaling.kind == model::Scaling::Kind::Sliding;
  const bool has_equivalence = !scaling.equivalence.empty();
  if (has_equivalence && settings.is("optimizer.kind", "muon")) {
    settings.refuse("model.scaling.learning_rates", "has none for Muon; use sgd or adamw, or `uniform`");
  }
  return optim::OptimizerSettings::read(
      settings, {.sgd = is_sliding || scaling.is_depth_mup() || has_equivalence, .muon = is_sliding});
}

}  // namespace

std::string device_name(DeviceKind kind) { return kDeviceNames.at(static_cast<size_t>(kind)); }

DeviceKind device_named(const std::string& name) {
  const auto found = std::ranges::find(kDeviceNames, name);
  ensure(found != kDeviceNames.end(), "a device's name has been checked");
  return static_cast<DeviceKind>(found - kDeviceNames.begin());
}

SettingsNode with_device(SettingsNode tree, DeviceKind kind) {
  return with(std::move(tree), {"device=" + device_name(kind)});
}

Keys RunSettings::keys() {
  Keys keys{"device", "threads", "output", kPlannedKey};
  for (const auto& [section, names] : std::vector<std::pair<std::string, Keys>>{
           {"train.",
            {"steps", "tokens", "epochs", "batch", "ramp.batch", "ramp.steps", "micro_batch", "seed", "precision",
             "stream_precision", "deterministic", "recompute", "valid_every", "valid_sequences", "stop_after",
             "stop_after_minutes", "resume_from", "max_skipped"}},
           {"checkpoint.", {"every", "keep", "keep_every", "minutes", "background"}},
           {"monitor.", {"timeout", "grace"}},
           {"log.", {"every", "norms", "progress", "profile", "trace"}}}) {
    for (const std::string& name : names) keys.push_back(section + name);
  }
  for (const Keys& more :
       {model::ModelSettings::keys(), io::DataSettings::keys(), optim::OptimizerSettings::keys(),
        optim::Schedule::keys(), parallel::Request::keys(), MachineSettings::keys(), TaskSettings::keys()}) {
    keys.insert(keys.end(), more.begin(), more.end());
  }
  return keys;
}

RunSettings RunSettings::read(const SettingsNode& tree, std::optional<int> ranks, Purpose purpose) {
  const SettingsNode plain = with_one_length(io::DataSettings::without_lists(tree));
  Settings settings(plain.find(kPlannedKey) != nullptr ? with(plain, {fmt::format("{}=null", kPlannedKey)}) : plain,
                    keys());
  RunSettings run{.model = model::ModelSettings::read(settings)};
  run.data = io::DataSettings::read(settings, tree, run.model.vocab);
  if (purpose == Purpose::Train && run.data.train.empty()) {
    settings.refuse("data.train", "pass data.train=FILE, with text or token files; a folder, pattern or list does too");
  }
  run.batch = read_batch(settings, run.data.sequence, ranks, purpose);
  run.loop.ramp = BatchRamp::read(settings, run.batch.sequences);
  if (run.loop.ramp.steps > 0) run.batch.ramp_from = run.loop.ramp.from;
  read_length(settings, purpose == Purpose::Train, run);
  read_train(settings, run.loop);
  run.tasks = TaskSettings::read(settings);
  run.optimizer = read_optimizer(settings, run.model.scaling);
  apply_tensor_rules(settings, run);
  run.schedule = optim::Schedule::read(settings, run.loop.steps);
  run.request = parallel::Request::read(settings, run.model, run.batch, ranks);
  run.machine = MachineSettings::read(settings, tree);
  read_job(settings, run.loop);
  run.execution = read_execution(settings, run.model, run.loop.device);
  run.settle_documents();
  run.execution.norms = run.loop.norms_every > 0;
  settings.check_all_read();

  run.resolved = settings.resolved();
  run.data.record_lists(run.resolved);
  run.resolved.set("train.precision", device::precision_name(run.execution.dtype));

  run.resolved.set("device", device_name(run.loop.device));
  // A job script gives its own time this way, which must not bind the next job through config.yaml.
  const SettingsNode* budget = tree.find("train.stop_after_minutes");
  if (budget != nullptr && budget->origin == "command line") mark_as_planned("train.stop_after_minutes", run.resolved);
  return run;
}

parallel::Workload RunSettings::workload(const Site& site) const {
  // The search knows only training steps. One with no optimizer state is the nearest to a forward pass.
  const optim::OptimizerSettings stateless{.kind = optim::OptimizerSettings::Kind::Sgd};
  parallel::Workload work{model, batch, execution, forward_only ? stateless : optimizer,
                          machine.describe(execution.on_gpu, site, request.ranks())};
  const std::optional<parallel::Speed> speed = work.machine.speed(execution.dtype, loop.threads, request.ranks());
  if (!speed)
    throw InputError("parallel.machine: {} has no speeds for {}; measure again, with these settings",
                     machine.file.string(), resolved.find("train.precision").value_or(""));
  work.speed = *speed;
  work.deterministic = loop.deterministic;
  for (const parallel::Machine& kind : work.machine.kinds)
    work.kind_speeds.push_back(*kind.speed(execution.dtype, loop.threads, request.ranks()));
  return work;
}

void RunSettings::settle_documents() {
  execution.documents = data.has_positions();
  execution.scores_documents = !tasks.sources.empty() && !execution.documents;
}

parallel::Choice RunSettings::choose(const Site& site) const {
  parallel::Choice choice = parallel::choose_plan(request, workload(site));
  const parallel::Candidate& best = choice.candidates.front();
  if (machine.memory && best.bytes > static_cast<double>(*machine.memory)) {
    throw InputError(
        "parallel.memory allows a rank {}, but the leanest layout found takes {} ({}); raise it, take more "
        "ranks, or fix fewer of the settings",
        as_bytes(*machine.memory), as_bytes(static_cast<int64_t>(best.bytes)), parallel::summary(best.layout));
  }
  choice.plan.forward_only = forward_only;
  return choice;
}

void RunSettings::record(const parallel::Plan& plan, const Site& site) {
  const ResolvedSettings given = resolved;
  parallel::record_layout(plan.layout, resolved);
  for (const std::string& key : keys()) {
    if (resolved.find(key) && !given.find(key) && key != kPlannedKey) mark_as_planned(key, resolved);
  }
  machine.record(site, resolved);
}

EarlySettings EarlySettings::read(const SettingsNode& tree) {
  Settings settings(tree, RunSettings::keys());
  return read_early(settings);
}

void mark_as_planned(const std::string& key, ResolvedSettings& resolved) {
  const std::string before = resolved.find(kPlannedKey).value_or("");
  const std::string others = before.empty() ? "" : before.substr(1, before.size() - 2) + "; ";
  resolved.set(kPlannedKey, quote_yaml(others + key + "=" + resolved.find(key).value_or("")));
}

SettingsNode without_planned(SettingsNode tree) {
  const SettingsNode* planned = tree.find(kPlannedKey);
  if (planned == nullptr) return tree;
  std::vector<std::string> removals{fmt::format("{}=null", kPlannedKey)};
  std::istringstream list(planned->text);
  for (std::string key, value; std::getline(list >> std::ws, key, '=') && std::getline(list, value, ';');) {
    const SettingsNode* node = tree.find(key);
    if (node == nullptr || node->layer > planned->layer) continue;
    std::vector<std::string> items;
    for (const SettingsNode& item : node->children) items.push_back(item.text);
    if (value == (items.empty() ? node->text : "[" + join(items, ", ") + "]")) removals.push_back(key + "=null");
  }
  return with(std::move(tree), removals);
}

SettingsNode with(SettingsNode tree, const std::vector<std::string>& overrides) {
  apply_overrides(tree, overrides);
  return tree;
}

}  // namespace cinch::train
