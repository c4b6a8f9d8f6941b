#include "analysis/reshard_settings.h"

#include "core/error.h"
#include "core/text.h"
#include "core/yaml.h"
#include "train/resume.h"

namespace cinch::analysis {
namespace {

using train::RunSettings;
using train::with;

// What belonged to the job that saved the checkpoint, and not to the run.
std::vector<std::string> forgotten(const RunSettings& saved, int64_t step, int ranks) {
  std::vector<std::string> words{"parallel=null", "train.recompute=null", "output=null"};
  if (saved.model.experts == 0) words.emplace_back("train.micro_batch=null");
  if (ranks != saved.request.ranks()) words.emplace_back("threads=null");
  if (saved.loop.stop_after <= step) words.emplace_back("train.stop_after=null");
  return words;
}

bool is_automatic(const SettingsNode& tree, const char* key) {
  return tree.find(key) == nullptr || tree.find(key)->text == "auto";
}

void check_same_recipe(const RunSettings& saved, const RunSettings& run) {
  std::vector<std::string> lines;
  for (const std::string& key : RunSettings::keys()) {
    const std::string before = saved.resolved.find(key).value_or("not set");
    const std::string after = run.resolved.find(key).value_or("not set");
    if (before == after || train::may_change(key, saved.model)) continue;
    lines.push_back(fmt::format("{}: was {}, now {}", key, before, after));
  }
  if (run.loop.steps < saved.loop.steps) {
    lines.push_back(fmt::format("train.steps: was {}, now {} (it may only grow)", saved.loop.steps, run.loop.steps));
  }
  if (lines.empty()) return;
  throw InputError("resharding keeps a run's recipe, and the overrides change it:\n  {}\nLeave these out.",
                   join(lines, "\n  "));
}

}  // namespace

RunSettings resharded_settings(const io::CheckpointReader& checkpoint, const io::fs::path& output, int ranks,
                               const std::vector<std::string>& overrides) {
  const io::Manifest& manifest = checkpoint.manifest();
  const SettingsNode saved_tree = parse_settings(manifest.settings, checkpoint.folder() / io::kManifestName);
  RunSettings saved = RunSettings::read(saved_tree, static_cast<int>(manifest.ranks));

  SettingsNode tree = with(saved_tree, forgotten(saved, manifest.position.step, ranks));
  tree = with(with(tree, {"train.precision=null"}), overrides);
  if (tree.find("output") != nullptr) throw InputError("command line: NEW_RUN is the `output`; remove that override");
  tree = with(tree, {"output=" + quote_yaml(io::fs::absolute(output))});
  // This may be a login node, whose own devices say nothing.
  if (is_automatic(tree, "device")) tree = with(tree, {"device=" + saved.loop.device});
  // As on resuming, a bf16 run is recorded as `auto` while it is on CPUs.
  const bool is_bf16_run = is_automatic(saved_tree, "train.precision") || saved.execution.dtype != device::DType::F32;
  const bool automatic = is_automatic(tree, "train.precision");
  if (automatic && !is_bf16_run) tree = with(tree, {"train.precision=fp32"});

  RunSettings run = RunSettings::read(tree, ranks);
  if (is_bf16_run) {
    const bool waits_for_gpu = automatic && !run.execution.on_gpu;
    if (waits_for_gpu) run.resolved.set("train.precision", "auto");
    saved.resolved.set("train.precision", waits_for_gpu ? "auto" : "bf16");
  }
  check_same_recipe(saved, run);
  return run;
}

}  // namespace cinch::analysis
