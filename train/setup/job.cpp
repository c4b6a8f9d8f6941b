#include "train/setup/job.h"

#include <algorithm>

#include "core/text.h"
#include "parallel/view/view.h"
#include "train/self_test/self_test.h"
#include "train/setup/initial_weights.h"
#include "train/setup/run_data.h"
#include "train/setup/run_tokens.h"
#include "train/setup/tokenizer_fit.h"

namespace cinch::train {

RunFolder::RunFolder(const io::fs::path& path, distributed::World& world) {
  checkpoints_ = on_first_rank(world, [&] {
    directory_.emplace(path);
    const std::vector<io::fs::path> oldest_first = io::list_checkpoints(path);
    return std::vector<std::string>(oldest_first.rbegin(), oldest_first.rend());
  });
}

void RunFolder::pass_over(const DamagedCheckpoint& error) {
  damage_.emplace_back(error.what());
  if (damage_.size() < checkpoints_.size()) return;
  throw distributed::SharedError(
      kExitBadInput, join(damage_, "; ") +
                         ". The run has no other checkpoint: restore one, or choose another `output` to start afresh");
}

std::vector<std::string> RunFolder::set_aside_damaged() {
  std::vector<std::string> lines(damage_.size());
  for (size_t i = 0; i < lines.size(); ++i) {
    lines[i] = fmt::format("warning: {}. It is passed over, and kept as {}", damage_[i],
                           directory_->set_aside(checkpoints_[i]));
  }
  return lines;
}

JobData::JobData(RunSettings& run, const parallel::Machine& machine, const io::CheckpointReader* resumed,
                 distributed::World& world) {
  run.data.eos = on_first_rank(world, [&] {
    tokenizer_ = open_tokenizer(run, resumed != nullptr);
    return end_of_document(run.data, tokenizer_.tokenizer);
  });
  if (resumed != nullptr) keep_data_rules(run.data, resumed->manifest());
  record_.is_unscreened = run.data.is_unscreened;
  record_.cuts_records = run.data.cuts_records;
  // Ranks with settings of their own would hang, or train a mixture.
  require_same(world, run.resolved.yaml() + parallel::machine_json(machine),
               "the settings differ from rank 0's; all ranks need the same files, arguments and working directory");
  const io::DataRecord* saved = resumed != nullptr && resumed->manifest().data ? &*resumed->manifest().data : nullptr;
  if (saved != nullptr) record_.first_step = saved->first_step;
  on_first_rank(world, [&] {
    io::Dataset& data = dataset_.emplace(run.data, run.model.vocab, run.loop.seed, run.loop.valid_sequences);
    checksum_ = data.scan();
    record_.valid_checksum = data.scan_valid();
    record_.files = saved != nullptr ? saved->files : data.trained_files();
    if (resumed != nullptr) return resume_data(run, data, checksum_, *resumed);
    check_tokenizer_fits(data, run.data, tokenizer_.tokenizer);
    if (run.loop.resume_from.empty()) data.carry_on({}, 0);
  });
}

void JobData::branch(const RunSettings& run, const io::CheckpointReader& parent, StartingPoint& start,
                     distributed::World& world) {
  record_.first_step = start.position.step;
  start.position.sequences = on_first_rank(world, [&] {
    const Trunk trunk = trunk_of(run, *dataset_, checksum_, parent);
    for (const auto& [file, tokens] : trunk.record.files) record_.files[file] = std::max(record_.files[file], tokens);
    const int64_t position = trunk.has_same_data ? start.position.sequences : 0;
    const std::vector<bool> known = dataset_->carry_on(trunk.record, position);
    for (size_t i = 0; i < known.size(); ++i) {
      if (known[i]) continue;
      start.notes.push_back(fmt::format("{} or its order is new, so it is read from its start",
                                        dataset_->is_mixed() ? run.data.train[i].name() : "the data"));
    }
    return position;
  });
}

void JobData::share(const RunSettings& run, distributed::World& world) {
  from_first_rank(
      world, [&] { return dataset_->describe(); },
      [&](const auto& described) { dataset_.emplace(described, run.data, run.loop.seed, world.rank()); });
}

io::DataRecord JobData::record_at(const io::RunPosition& position) const {
  io::DataRecord record = record_;
  record.streams = dataset_->progress_at(position.sequences);
  return record;
}

Job::Job(const SettingsNode& given, RunFolder& folder, distributed::World& world)
    : progress_([&world] { world.beat(); }), folder_(folder) {
  const EarlySettings early = EarlySettings::read(given);
  device_ = open_device(early.device, early.deterministic, world);
  const SettingsNode tree = with_device(given, device_.kind);
  const bool resumes = !folder.checkpoint().empty();
  if (resumes) {
    read_checkpoint(world, [&] {
      if (world.rank() == 0) open_own_checkpoint(folder.checkpoint());
    });
    share_checkpoint(world);
  }
  parallel::Machine machine;
  together(world, [&] {
    run_ = resumes ? resumed_settings(tree, world.size(), *checkpoint_) : RunSettings::read(tree, world.size());
    machine = run_.machine.describe(run_.execution.on_gpu, {}, world.size());
  });
  data_.emplace(run_, machine, checkpoint(), world);
  if (resumes) together(world, [&] { start_ = resume_from(run_, *checkpoint_); });
  if (!resumes && !run_.loop.resume_from.empty()) open_branch(world);
  data_->share(run_, world);
  run_.data.packs_records = data_->dataset().packs_records();
  run_.settle_documents();
  together(world, [&] {
    settle_length(start_.position, data_->dataset().epoch_sequences(), run_);
    if (checkpoint_) check_length(run_, start_, *checkpoint_);
  });
  on_first_rank(world, [&] {
    settle_initial_weights(run_, checkpoint());
    hf_files_ = find_hf_files(checkpoint_ ? checkpoint_->folder() : "", run_.model.init_from);
    record_tokens(run_, data_->tokenizer().tokenizer, data_->dataset(), checkpoint(), resumes);
    const std::string jump = checkpoint_ ? learning_rate_jump(run_, *checkpoint_) : "";
    if (!jump.empty()) start_.notes.push_back(jump);
  });
  tasks_.emplace(run_, data_->tokenizer().tokenizer, world);
  if (const int64_t count = tasks_->truncated(); count > 0) {
    start_.notes.push_back(fmt::format("warning: data.sequence = {} truncates {} of train.tasks", run_.data.sequence,
                                       counted(count, "example")));
  }

  fitted_ = fit_plan(run_, device_, world);
  device_.use_threads(world.rank(), run_.loop.threads);
  run_.resolved.set("threads", std::to_string(device_.threads.count));
  if (world.rank() == 0) plan_json_ = parallel::plan_json(plan(), rank_bytes(), device_name(device_.kind));
  for (const std::string& line : require_sound_gpus(run_, plan().layout, device_, world)) start_.notes.push_back(line);
}

void Job::open_own_checkpoint(const io::fs::path& path) {
  const int64_t step = checkpoint_.emplace(path).manifest().position.step;
  // One that was copied under another name would hide those that are truly newer.
  if (path.filename() != io::checkpoint_name(step)) {
    throw InputError("{} holds step {}, not that of its name", path.string(), step);
  }
}

// A manifest grows with the ranks that wrote it, so only rank 0 reads it.
void Job::share_checkpoint(distributed::World& world) {
  from_first_rank(
      world, [&] { return std::pair(checkpoint_->folder().string(), checkpoint_->manifest()); },
      [&](auto found) { checkpoint_.emplace(found.first, std::move(found.second)); });
}

void Job::open_branch(distributed::World& world) {
  on_first_rank(world, [&] {
    io::naming("train.resume_from", [&] { checkpoint_.emplace(io::pin_checkpoint(run_.loop.resume_from).folder()); });
  });
  share_checkpoint(world);
  start_schedule_at(checkpoint_->manifest().position.step, run_);
  together(world, [&] { start_ = branch_from(run_, *checkpoint_); });
  data_->branch(run_, *checkpoint_, start_, world);
}

std::vector<std::string> Job::start_folder() {
  std::vector<std::string> lines = folder_.directory()->start(run_.resolved.yaml(), plan_json_);
  for (const std::string& line : folder_.set_aside_damaged()) lines.push_back(line);
  keep_tokenizer(data_->tokenizer().tokenizer, run_.loop.output);
  keep_hf_files(hf_files_, run_.loop.output);
  return lines;
}

io::Manifest Job::manifest_at(const io::RunPosition& position) const {
  io::Manifest manifest{position,   plan().layout.ranks(), run_.resolved.yaml(),
                        plan_json_, data_->checksum(),     plan().tensor_shapes()};
  manifest.data = data_->record_at(position);
  return manifest;
}

}  // namespace cinch::train
