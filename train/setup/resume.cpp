#include "train/setup/resume.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "parallel/plan/saved.h"

namespace cinch::train {
namespace {

constexpr const char* kAddingATokenizer =
    "\nTo add a forgotten tokenizer, branch with train.resume_from=RUN and a new `output`, or pass --tokenizer to "
    "`cinch eval`, `generate` and `export`.";

// Keys, and sections with their dot. The content of data.train is compared apart, and train.steps may only grow.
bool is_free(const std::string& key) {
  constexpr std::array<std::string_view, 26> kFree{"parallel.",
                                                   "monitor.",
                                                   "train.stop_after_minutes",
                                                   "checkpoint.",
                                                   "log.",
                                                   "device",
                                                   "threads",
                                                   "output",
                                                   "model.init_from",
                                                   "model.init_checksum",
                                                   "data.train",
                                                   "data.valid",
                                                   "data.valid_documents",
                                                   "data.dtype",
                                                   "train.steps",
                                                   "train.tokens",
                                                   "train.epochs",
                                                   "train.tasks",
                                                   "train.tasks_every",
                                                   "train.task_examples",
                                                   "train.recompute",
                                                   "train.stream_precision",
                                                   "train.valid_every",
                                                   "train.valid_sequences",
                                                   "train.stop_after",
                                                   "train.max_skipped"};
  return std::ranges::any_of(
      kFree, [&](std::string_view free) { return free.ends_with('.') ? key.starts_with(free) : key == free; });
}

std::string precision_in(const SettingsNode& tree) {
  const SettingsNode* node = tree.find("train.precision");
  return node == nullptr ? "auto" : node->text;
}

bool is_checkpoint_of(const io::fs::path& path, const io::fs::path& run) {
  std::error_code absent;
  return io::fs::equivalent(io::run_of(path).value_or(""), run, absent);
}

// The run that it branched from may move or go away, but no other may take its place. It may name itself.
bool has_same_trunk(const io::fs::path& saved, const io::fs::path& now, const io::fs::path& output) {
  if (now.empty() || !io::is_reachable(now) || is_checkpoint_of(now, output) || io::is_same_file(now, output))
    return true;
  return !saved.empty() && (!io::is_reachable(saved) || io::is_same_file(saved, now));
}

bool balances_each_sequence(const RunSettings& run) {
  return !run.model.balance_over_micro_batch || (!run.model.balance_over_replicas && run.request.micro_batch == 1);
}

bool may_change(const std::string& key, const RunSettings& saved, const RunSettings& now) {
  if (is_free_balance(key, saved, now)) return true;
  if (key == "train.resume_from") return has_same_trunk(saved.loop.resume_from, now.loop.resume_from, now.loop.output);
  if (key == "data.eos") return !saved.data.documents;
  if (key == "data.boundaries") return !saved.data.documents || !now.resolved.find(key);
  if (key == "data.bos" || key == "data.context") return true;
  // It may move. Its content is compared with the run's copy.
  if (key == "data.tokenizer") return !saved.data.tokenizer.empty() && !now.data.tokenizer.empty();
  return is_free(key);
}

bool keeps_the_weights(const std::string& key, const RunSettings& saved, const RunSettings& now) {
  if (key == "model.moe.bias_rate") return saved.model.bias_rate && now.model.bias_rate;
  return !key.starts_with("model.") || key == "model.moe.aux_weight" || key == "model.moe.balance" ||
         key == "model.z_loss" || key == "model.scaling.learning_rates" || is_of_context(key);
}

// The default balance follows train.micro_batch, so a new or a kept micro-batch would change the run's.
SettingsNode in_saved_balance(const SettingsNode& given, const RunSettings& saved) {
  const bool keeps = given.find("model.moe") != nullptr && given.find("model.moe.balance") == nullptr &&
                     saved.model.experts > 0 && balances_each_sequence(saved);
  return keeps ? with(given, {"model.moe.balance=" + *saved.resolved.find("model.moe.balance")}) : given;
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
  if (balances_each_sequence(saved)) keep("train.micro_batch");
  keep("train.recompute");
  // Measurements still hold where the device is the same.
  if (io::is_reachable(saved.machine.file) && EarlySettings::read(given).device == saved.loop.device)
    keep("parallel.machine");
  for (const std::string& key : MachineSettings::keys()) keys.push_back(key);
  try {
    RunSettings run = RunSettings::read(with(given, left_out), saved.request.ranks());
    const auto agrees = [&](const std::string& key) {
      return !is_given(key) || run.resolved.find(key) == saved.resolved.find(key);
    };
    if (!std::ranges::all_of(keys, agrees)) return std::nullopt;
    for (const std::string& kept : left_out) {
      if (const std::string key = kept.substr(0, kept.find('=')); key != "parallel.machine")
        mark_as_planned(key, run.resolved);
    }
    parallel::keep_saved_plan(plan, run.model, run.request);
    return run;
  } catch (const InputError&) {
    // What is given does not fit the saved layout. If it is wrong in itself, reading it alone will say so.
    return std::nullopt;
  }
}

Difference shortening(const RunSettings& saved, const RunSettings& now) {
  return {"train.steps", fmt::format("was {}, now {} (it may only grow; train.stop_after ends a run early)",
                                     saved.loop.steps, now.loop.steps)};
}

[[noreturn]] void refuse_resume(const RunSettings& saved, const RunSettings& run, int64_t step,
                                const std::vector<Difference>& changed) {
  const bool adds_tokenizer = saved.data.tokenizer.empty() && !run.data.tokenizer.empty();
  throw InputError("cannot resume {} from step {}, because its settings differ:{}\n{}; to resume, restore these.{}",
                   run.loop.output.string(), step, as_lines(changed), kWayToANewRun,
                   adds_tokenizer ? kAddingATokenizer : "");
}

}  // namespace

void read_checkpoint(distributed::World& world, const std::function<void()>& work) {
  distributed::together<DamagedCheckpoint>(world, [&] {
    try {
      work();
    } catch (const io::NewerFormatError&) {
      throw;  // It is whole, and must not be passed over.
    } catch (const InputError& error) {
      throw DamagedCheckpoint(kExitBadInput, error.what());
    }
  });
}

SettingsNode settings_in(const io::CheckpointReader& checkpoint) {
  SettingsNode tree = parse_settings(checkpoint.manifest().settings, checkpoint.folder() / io::kManifestName);
  const auto is_on = [&](const char* key) { return tree.find(key) != nullptr && tree.find(key)->text == "true"; };
  // Before there was this key, no index was read.
  const bool lacks_rule =
      (is_on("data.documents") || is_on("data.valid_documents")) && tree.find("data.boundaries") == nullptr;
  return lacks_rule ? with(std::move(tree), {"data.boundaries=eos"}) : tree;
}

RunSettings saved_settings(const io::CheckpointReader& checkpoint) {
  return RunSettings::read(settings_in(checkpoint), static_cast<int>(checkpoint.manifest().ranks));
}

io::DataSettings data_settings_in(const SettingsNode& tree, int64_t vocab) {
  Settings settings(io::DataSettings::without_lists(tree), RunSettings::keys());
  return io::DataSettings::read(settings, tree, vocab);
}

bool is_free_balance(const std::string& key, const RunSettings& saved, const RunSettings& now) {
  return (key == "train.micro_batch" || key == "model.moe.balance") && balances_each_sequence(saved) &&
         balances_each_sequence(now);
}

bool is_of_context(const std::string& key) { return key.starts_with("model.rope") || key == "model.window"; }

std::vector<Difference> differences(const RunSettings& saved, const RunSettings& now) {
  std::vector<Difference> changes;
  for (const std::string& key : RunSettings::keys()) {
    // A design is recorded as a word, or as the kind of a map.
    if (key == "model.residual.kind") continue;
    const auto value_in = [&](const RunSettings& run) {
      return key == "model.residual" ? run.model.residual : run.resolved.find(key).value_or("not set");
    };
    const std::string before = value_in(saved);
    const std::string after = value_in(now);
    if (before == after || may_change(key, saved, now)) continue;
    changes.push_back({key, fmt::format("was {}, now {}", before, after)});
  }
  if (!now.loop.length.is_open && now.loop.steps < saved.loop.steps) changes.push_back(shortening(saved, now));
  return changes;
}

std::string as_lines(const std::vector<Difference>& changes) {
  std::string lines;
  for (const auto& [key, text] : changes) lines += fmt::format("\n  {}: {}", key, text);
  return lines;
}

RunSettings in_saved_precision(const SettingsNode& given, const SettingsNode& saved_tree, RunSettings& saved,
                               const std::function<RunSettings(const SettingsNode&)>& read) {
  const bool automatic = precision_in(given) == "auto";
  const std::string precision = precision_in(saved_tree);
  if (precision == "fp32" || (precision == "bf16" && !saved.execution.on_gpu)) {
    return read(automatic ? with(given, {"train.precision=" + precision}) : given);
  }
  RunSettings run = read(given);
  const bool waits_for_gpu = automatic && !run.execution.on_gpu;
  if (waits_for_gpu) run.resolved.set("train.precision", "auto");
  saved.resolved.set("train.precision", waits_for_gpu ? "auto" : "bf16");
  return run;
}

std::string learning_rate_jump(const RunSettings& run, const io::CheckpointReader& checkpoint) {
  const RunSettings saved = saved_settings(checkpoint);
  const int64_t step = checkpoint.manifest().position.step;
  const double next = run.schedule.lr(step);
  if (step == 0 || next == saved.schedule.lr(step)) return "";
  return fmt::format("{}the learning rate goes from {:.3g} in step {} to {:.3g} in step {}",
                     saved.loop.steps == run.loop.steps || saved.schedule.start != run.schedule.start ||
                             saved.schedule.kind != run.schedule.kind || saved.schedule.peak != run.schedule.peak
                         ? ""
                         : fmt::format("train.steps was {} and is now {}, so ", saved.loop.steps, run.loop.steps),
                     saved.schedule.lr(step - 1), step, next, step + 1);
}

RunSettings resumed_settings(const SettingsNode& given, int ranks, const io::CheckpointReader& checkpoint) {
  const io::Manifest& manifest = checkpoint.manifest();
  RunSettings saved = saved_settings(checkpoint);
  RunSettings run =
      in_saved_precision(in_saved_balance(given, saved), settings_in(checkpoint), saved, [&](const SettingsNode& tree) {
        std::optional<RunSettings> kept =
            manifest.ranks == ranks ? in_saved_layout(tree, saved, manifest.plan) : std::nullopt;
        return kept ? std::move(*kept) : RunSettings::read(tree, ranks);
      });
  // Forgetting a flag must not delete checkpoints.
  if (given.find("checkpoint.keep") == nullptr) {
    run.loop.checkpoint_keep = saved.loop.checkpoint_keep;
    run.resolved.set("checkpoint.keep", saved.resolved.find("checkpoint.keep").value_or(""));
  }
  if (given.find("checkpoint.keep_every") == nullptr && saved.loop.checkpoint_keep_every > 0) {
    run.loop.checkpoint_keep_every = saved.loop.checkpoint_keep_every;
    run.resolved.set("checkpoint.keep_every", std::to_string(saved.loop.checkpoint_keep_every));
  }
  if (given.find("data.boundaries") == nullptr && saved.data.cuts_at_eos) {
    run.data.cuts_at_eos = true;
    run.resolved.set("data.boundaries", "eos");
    mark_as_planned("data.boundaries", run.resolved);
  }
  if (saved.resolved.find("optimizer.schedule.start")) start_schedule_at(saved.schedule.start, run);
  const std::vector<Difference> changed = differences(saved, run);
  if (!changed.empty()) refuse_resume(saved, run, manifest.position.step, changed);
  return run;
}

// The key stays in a branch's command when that is run again, so it is only an error where it cannot have that meaning.
StartingPoint resume_from(const RunSettings& run, const io::CheckpointReader& checkpoint) {
  const io::fs::path& named = run.loop.resume_from;
  std::error_code absent;
  if (is_checkpoint_of(named, run.loop.output) && !io::fs::equivalent(named, checkpoint.folder(), absent)) {
    throw InputError(
        "train.resume_from = {} lies in the run itself, which carries on from its newest checkpoint; to go back, "
        "branch into a new `output`",
        named.string());
  }
  StartingPoint start{.position = checkpoint.manifest().position};
  if (start.position.step > 0) start.notes.push_back(fmt::format("resuming after step {}", start.position.step));
  if (!named.empty())
    start.notes.emplace_back("note: train.resume_from is not read, as the run has checkpoints of its own");
  return start;
}

StartingPoint branch_from(const RunSettings& run, const io::CheckpointReader& checkpoint) {
  const io::Manifest& manifest = checkpoint.manifest();
  const RunSettings saved = saved_settings(checkpoint);
  std::vector<Difference> changes = differences(saved, run);
  std::erase_if(changes, [](const Difference& change) { return change.key == "train.steps"; });
  std::vector<Difference> of_model = changes;
  std::erase_if(of_model, [&](const Difference& change) { return keeps_the_weights(change.key, saved, run); });
  if (!of_model.empty()) {
    throw InputError("train.resume_from: {} holds another model:{}\nA branch may change the recipe, but not these.",
                     checkpoint.folder().string(), as_lines(of_model));
  }
  // Adam's correction of its bias counts the updates of all tensors together, so none can start alone.
  const bool thaws = std::ranges::any_of(manifest.tensors, [&](const TensorShape& tensor) {
    return saved.optimizer.tensors.freezes(tensor.name) && !run.optimizer.tensors.freezes(tensor.name);
  });
  StartingPoint branch{true,
                       manifest.position,
                       saved.optimizer.state_names() == run.optimizer.state_names() && !thaws,
                       {fmt::format("branching from {}{}", checkpoint.folder().string(),
                                    changes.empty() ? "" : ", with" + as_lines(changes))}};
  branch.position.skipped_in_a_row = 0;
  if (!branch.keeps_optimizer) {
    branch.position.updates = 0;
    branch.notes.emplace_back("the optimizer keeps other state than before, and starts it from zero");
  }
  return branch;
}

void check_length(const RunSettings& run, const StartingPoint& start, const io::CheckpointReader& checkpoint) {
  const int64_t step = start.position.step;
  if (!start.is_branch) {
    const RunSettings saved = saved_settings(checkpoint);
    if (run.loop.steps < saved.loop.steps) refuse_resume(saved, run, step, {shortening(saved, run)});
  } else if (run.loop.last_step() <= step) {
    throw InputError("train.resume_from: {} is at step {}{}, and a branch counts on from there; raise {} above that",
                     checkpoint.folder().string(), step,
                     run.loop.length.tokens > 0 ? ", after " + counted(start.position.tokens, "token") : "",
                     run.loop.steps > step ? "train.stop_after" : run.loop.length.key());
  }
}

}  // namespace cinch::train
