#include "tools/checkpoint/reshard.h"

#include "core/error.h"
#include "core/text.h"
#include "core/yaml.h"
#include "parallel/view/view.h"
#include "tools/checkpoint/rewrite.h"
#include "train/setup/resume.h"

namespace cinch::tools {
namespace {

using train::RunSettings;
using train::with;

// What belonged to the job that saved the checkpoint, and not to the run.
std::vector<std::string> forgotten(const RunSettings& saved, int64_t step, int ranks) {
  std::vector<std::string> words{"parallel=null", "train.recompute=null", "train.stop_after_minutes=null",
                                 "output=null"};
  if (!saved.model.balance_over_micro_batch) words.emplace_back("train.micro_batch=null");
  if (ranks != saved.request.ranks()) words.emplace_back("threads=null");
  if (saved.loop.stop_after <= step) words.emplace_back("train.stop_after=null");
  return words;
}

bool is_automatic(const SettingsNode& tree, const char* key) {
  return tree.find(key) == nullptr || tree.find(key)->text == "auto";
}

}  // namespace

RunSettings resharded_settings(const io::CheckpointReader& checkpoint, const io::fs::path& output, int ranks,
                               const std::vector<std::string>& overrides, const std::vector<std::string>& reshaping) {
  const io::Manifest& manifest = checkpoint.manifest();
  const SettingsNode saved_tree = train::settings_in(checkpoint);
  RunSettings saved = RunSettings::read(saved_tree, static_cast<int>(manifest.ranks));

  SettingsNode tree = with(with(saved_tree, forgotten(saved, manifest.position.step, ranks)), reshaping);
  tree = with(with(tree, {"train.precision=null"}), overrides);
  if (tree.find("output") != nullptr) throw InputError("command line: NEW_RUN is the `output`; remove that override");
  tree = with(tree, {"output=" + quote_yaml(io::fs::absolute(output))});
  // This may be a login node, whose own devices say nothing.
  if (is_automatic(tree, "device")) tree = train::with_device(tree, saved.loop.device);

  RunSettings run = train::in_saved_precision(
      tree, saved_tree, saved, [&](const SettingsNode& given) { return RunSettings::read(given, ranks); });
  train::settle_length(manifest.position, 0, run);
  std::vector<train::Difference> changes = train::differences(saved, run);
  if (!reshaping.empty()) std::erase_if(changes, [](const auto& change) { return change.key.starts_with("model."); });
  if (changes.empty()) return run;
  throw InputError(
      "{} keeps a run's recipe, and the overrides change it:{}\nLeave these out; train.resume_from can branch from the "
      "result with another recipe.",
      reshaping.empty() ? "resharding" : "growing", train::as_lines(changes));
}

void reshard(const ReshardRequest& request, std::FILE* log) {
  const std::unique_ptr<io::CheckpointReader> checkpoint = open_to_rewrite(request.run, request.new_run);
  const io::Manifest& saved = checkpoint->manifest();
  const std::string folder = checkpoint->folder().string();
  Rewrite rewrite(*checkpoint, resharded_settings(*checkpoint, request.new_run, request.ranks, request.overrides),
                  request.new_run);
  if (rewrite.plan().tensor_shapes() != saved.tensors) {
    throw InputError("cannot load the checkpoint {}: its tensors are not those of its settings", folder);
  }
  const std::string line =
      fmt::format("resharding {} ({}) from {} to {}: {}\n", folder, as_bytes(rewrite.bytes()),
                  counted(saved.ranks, "rank"), request.ranks, parallel::summary(rewrite.plan().layout));
  std::fputs(line.c_str(), log);
  rewrite.write(reader_of(*checkpoint), log);
  rewrite.commit(log);
}

}  // namespace cinch::tools
