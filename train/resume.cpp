#include "train/resume.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "parallel/view/view.h"

namespace cinch::train {
namespace {

constexpr const char* kWayOut = "To start a new run, choose another `output`";

// Keys, and sections with their dot. The content of data.train is compared apart, and train.steps may only grow.
bool is_free(const std::string& key) {
  constexpr std::array<std::string_view, 19> kFree{"parallel.",
                                                   "monitor.",
                                                   "train.resume_from",
                                                   "train.stop_after_minutes",
                                                   "checkpoint.",
                                                   "log.",
                                                   "device",
                                                   "threads",
                                                   "output",
                                                   "model.init_from",
                                                   "data.train",
                                                   "data.valid",
                                                   "train.steps",
                                                   "train.micro_batch",
                                                   "train.recompute",
                                                   "train.valid_every",
                                                   "train.valid_sequences",
                                                   "train.stop_after",
                                                   "train.max_skipped"};
  return std::any_of(kFree.begin(), kFree.end(),
                     [&](std::string_view free) { return free.ends_with('.') ? key.starts_with(free) : key == free; });
}

std::string precision_in(const SettingsNode& tree) {
  const SettingsNode* node = tree.find("train.precision");
  return node == nullptr ? "auto" : node->text;
}

std::vector<std::string> differences(const RunSettings& saved, const RunSettings& now) {
  std::vector<std::string> lines;
  for (const std::string& key : RunSettings::keys()) {
    const std::string before = saved.resolved.find(key).value_or("not set");
    const std::string after = now.resolved.find(key).value_or("not set");

    if (!may_change(key, saved.model) && before != after)
      lines.push_back(fmt::format("{}: was {}, now {}", key, before, after));
  }
  if (now.loop.steps < saved.loop.steps) {
    lines.push_back(fmt::format("train.steps: was {}, now {} (it may only grow; train.stop_after ends a run early)",
                                saved.loop.steps, now.loop.steps));
  }
  return lines;
}

std::optional<RunSettings> in_saved_layout(const SettingsNode& given, const RunSettings& saved,
                                           const std::string& plan) {
  Keys keys = parallel::Request::keys();
  const auto is_given = [&](const std::string& key) {
    return given.find(key) != nullptr && (key != "parallel.cost" || given.find(key)->text != "auto");
  };
  std::vector<std::string> left_out;
  const auto keep = [&](const std::string& key) {
    const std::optional<std::string> value = saved.resolved.find(key);
    if (value && !is_given(key)) left_out.push_back(key + "=" + *value);
  };
  for (const std::string& key : keys) keep(key);
  if (saved.model.experts == 0) keep("train.micro_batch");
  keep("train.recompute");
  // Measurements still hold where the device is the same.
  if (io::is_present(saved.machine.file) && EarlySettings::read(given).device == saved.loop.device)
    keep("parallel.machine");
  for (const std::string& key : MachineSettings::keys()) keys.push_back(key);
  try {
    RunSettings run = RunSettings::read(with(given, left_out), saved.request.ranks());
    const auto agrees = [&](const std::string& key) {
      return !is_given(key) || run.resolved.find(key) == saved.resolved.find(key);
    };
    if (!std::all_of(keys.begin(), keys.end(), agrees)) return std::nullopt;
    parallel::keep_saved_plan(plan, run.model, run.request);
    return run;
  } catch (const InputError&) {
    // What is given does not fit the saved layout. If it is wrong in itself, reading it alone will say so.
    return std::nullopt;
  }
}

SettingsNode settings_in(const io::CheckpointReader& checkpoint) {
  return parse_settings(checkpoint.manifest().settings, checkpoint.folder() / io::kManifestName);
}

}  // namespace

bool may_change(const std::string& key, const model::ModelSettings& model) {
  return is_free(key) && (key != "train.micro_batch" || model.experts == 0);
}

RunSettings resumed_settings(const SettingsNode& given, int ranks, const io::CheckpointReader& checkpoint) {
  const io::Manifest& manifest = checkpoint.manifest();
  // Read by this release's code, so that a setting added since then compares by its default.
  const SettingsNode saved_tree = settings_in(checkpoint);
  RunSettings saved = RunSettings::read(saved_tree, static_cast<int>(manifest.ranks));
  // `auto` keeps the run's precision. A CPU carries on a bf16 run in fp32, from its master weights, and records `auto`,
  // so that the run is bf16 again on its next GPU.
  const bool is_bf16_run = precision_in(saved_tree) != "fp32";
  const bool automatic = precision_in(given) == "auto";
  const SettingsNode tree = automatic && !is_bf16_run ? with(given, {"train.precision=fp32"}) : given;
  std::optional<RunSettings> kept =
      manifest.ranks == ranks ? in_saved_layout(tree, saved, manifest.plan) : std::nullopt;
  RunSettings run = kept ? std::move(*kept) : RunSettings::read(tree, ranks);
  if (is_bf16_run && automatic && !run.execution.on_gpu) run.resolved.set("train.precision", "auto");
  if (is_bf16_run) saved.resolved.set("train.precision", automatic && !run.execution.on_gpu ? "auto" : "bf16");
  // Forgetting a flag must not delete checkpoints.
  if (tree.find("checkpoint.keep") == nullptr) {
    run.loop.checkpoint_keep = saved.loop.checkpoint_keep;
    run.resolved.set("checkpoint.keep", saved.resolved.find("checkpoint.keep").value_or(""));
  }
  if (tree.find("checkpoint.keep_every") == nullptr && saved.loop.checkpoint_keep_every > 0) {
    run.loop.checkpoint_keep_every = saved.loop.checkpoint_keep_every;
    run.resolved.set("checkpoint.keep_every", std::to_string(saved.loop.checkpoint_keep_every));
  }
  const std::vector<std::string> changed = differences(saved, run);
  if (changed.empty()) return run;
  throw InputError("cannot resume {} from step {}, because its settings differ:\n  {}\n{}; to resume, restore these.",
                   run.loop.output.string(), manifest.position.step, join(changed, "\n  "), kWayOut);
}

Branch branch_from(const RunSettings& run, const std::string& data_checksum, const io::CheckpointReader& checkpoint) {
  const io::Manifest& manifest = checkpoint.manifest();
  const RunSettings saved = RunSettings::read(settings_in(checkpoint), static_cast<int>(manifest.ranks));
  std::vector<std::string> changes = differences(saved, run);
  std::erase_if(changes, [](const std::string& line) { return line.starts_with("train.steps"); });
  std::vector<std::string> of_model;
  for (const std::string& line : changes) {
    const bool keeps_the_weights = line.starts_with("model.moe.aux_weight") || line.starts_with("model.moe.balance") ||
                                   line.starts_with("model.rope_theta");
    if (line.starts_with("model.") && !keeps_the_weights) of_model.push_back(line);
  }
  if (!of_model.empty()) {
    throw InputError("train.resume_from: {} holds another model:\n  {}\nA branch may change the recipe, but not these.",
                     checkpoint.folder().string(), join(of_model, "\n  "));
  }
  if (run.loop.last_step() <= manifest.position.step) {
    throw InputError("train.resume_from: {} is at step {}, and a branch counts on from there; raise {} above that",
                     checkpoint.folder().string(), manifest.position.step,
                     run.loop.steps > manifest.position.step ? "train.stop_after" : "train.steps");
  }
  Branch branch{manifest.position,
                saved.optimizer.state_names() == run.optimizer.state_names(),
                {fmt::format("branching from {}{}", checkpoint.folder().string(),
                             changes.empty() ? "" : ", with\n  " + join(changes, "\n  "))}};
  branch.position.skipped_in_a_row = 0;
  if (!branch.keeps_optimizer) {
    branch.position.updates = 0;
    branch.notes.emplace_back("the optimizer keeps other state than before, and starts it from zero");
  }
  const auto differs = [&](const char* key) { return saved.resolved.find(key) != run.resolved.find(key); };
  if (data_checksum != manifest.data_checksum || differs("data.sequence") || differs("data.shuffle") ||
      differs("data.split") || differs("train.seed")) {
    branch.position.sequences = 0;
    branch.notes.emplace_back("the data or its order differs, so it is read from its start");
  }
  return branch;
}

void check_same_data(const RunSettings& run, const std::string& data_checksum, const io::CheckpointReader& checkpoint) {
  const io::Manifest& manifest = checkpoint.manifest();
  if (data_checksum == manifest.data_checksum) return;
  const SettingsNode saved = parse_settings(manifest.settings, io::kManifestName);
  throw InputError(
      "cannot resume {} from step {}: data.train = {} does not hold the tokens that the run was trained on "
      "(then at {}). {}; to resume, restore the data.",
      run.loop.output.string(), manifest.position.step, run.data.train.string(), saved.find("data.train")->text,
      kWayOut);
}

}  // namespace cinch::train
