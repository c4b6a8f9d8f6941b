#include "tools/checkpoint/rewrite.h"

#include <algorithm>
#include <deque>

#include "core/error.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "io/checkpoint/checkpoint.h"
#include "io/file/atomic_output.h"
#include "io/run/metrics.h"
#include "parallel/view/view.h"
#include "train/setup/resume.h"
#include "train/setup/run_data.h"
#include "train/setup/run_tokenizer.h"
#include "train/setup/run_tokens.h"

namespace cinch::tools {
namespace {

namespace fs = io::fs;
using parallel::Block;

// Shards that are written side by side. A larger job takes several passes, each over the pieces that its ranks need.
constexpr int kRanksPerPass = 128;

void say(std::FILE* log, const std::string& line) { std::fprintf(log, "%s\n", line.c_str()); }

void check_apart(const fs::path& checkpoint, const fs::path& new_run) {
  if (new_run.empty()) throw InputError("NEW_RUN is empty; name a new folder");
  const std::optional<fs::path> run = io::run_of(checkpoint);
  const fs::path input = run ? *run / "checkpoints" : checkpoint;
  std::error_code absent;
  for (fs::path folder = fs::weakly_canonical(fs::absolute(new_run), absent); folder.has_relative_path();
       folder = folder.parent_path()) {
    if (!fs::equivalent(folder, input, absent)) continue;
    throw InputError("{} lies in {}, which is being read; name a folder outside it", new_run.string(), input.string());
  }
}

// Some file systems give no sizes.
void check_room(const fs::path& folder, int64_t bytes) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  if (unknown || space.capacity == 0 || space.available >= static_cast<uintmax_t>(bytes)) return;
  throw RunError("cannot write to {}: the checkpoint takes {}, and {} is free", folder.string(), as_bytes(bytes),
                 as_bytes(static_cast<int64_t>(space.available)));
}

// A checkpoint that was taken out of its run has none, and the new run's begin with its next step.
void copy_metrics(const io::CheckpointReader& checkpoint, const fs::path& target, std::FILE* log) {
  const std::optional<fs::path> run = io::run_of(checkpoint.folder());
  if (run && io::is_present(*run / target.filename())) {
    return io::copy_metrics(*run / target.filename(), target, checkpoint.manifest().position.step);
  }
  say(log, "note: the checkpoint has no metrics.jsonl two folders up, so the new run's starts empty");
  io::write_atomically(target, "");
}

void copy_tokenizer(const io::CheckpointReader& checkpoint, const fs::path& named, const fs::path& target,
                    std::FILE* log) {
  if (named.empty()) return;
  const std::optional<fs::path> run = io::run_of(checkpoint.folder());
  const fs::path path = run && io::is_folder(*run / train::kTokenizerFolder) ? *run / train::kTokenizerFolder : named;
  if (io::is_present(path)) return train::keep_tokenizer(io::Tokenizer(path), target);
  say(log, fmt::format("note: the tokenizer is neither in the checkpoint's run nor at {}; name it to train on",
                       named.string()));
}

// Tensor by tensor and from the top down, which is the order that reads each piece once, and each shard from its start
// to its end.
std::vector<std::pair<Block, int>> blocks_with_owners(const parallel::Plan& plan, Range ranks) {
  std::vector<std::pair<Block, int>> blocks;
  for (auto rank = static_cast<int>(ranks.begin); rank < ranks.end; ++rank) {
    for (const Block& block : parallel::blocks_of(plan, parallel::shares_of(plan, rank))) {
      if (block.is_owned) blocks.emplace_back(block, rank);
    }
  }
  std::ranges::sort(blocks, {}, [](const auto& one) { return std::pair(one.first.parameter, one.first.box); });
  return blocks;
}

std::vector<io::StoredBox> write_shards(const ReadBox& read, const parallel::Plan& plan,
                                        const optim::OptimizerSettings& optimizer, const fs::path& folder,
                                        ProgressBar& progress) {
  std::vector<std::string> states = optimizer.state_names();
  states.insert(states.begin(), io::kWeightsState);
  std::vector<float> values;
  std::vector<io::StoredBox> pieces;
  for (int first = 0; first < plan.layout.ranks(); first += kRanksPerPass) {
    const Range ranks{first, std::min(first + kRanksPerPass, plan.layout.ranks())};
    std::deque<io::ShardWriter> shards;
    for (int rank = first; rank < ranks.end; ++rank) shards.emplace_back(folder, rank);
    const std::vector<std::pair<Block, int>> blocks = blocks_with_owners(plan, ranks);
    for (const std::string& state : states) {
      for (const auto& [block, owner] : blocks) {
        if (state != io::kWeightsState && !optimizer.keeps(state, plan.parameters[block.parameter])) continue;
        const TensorShape& tensor = plan.parameters[block.parameter].shape;
        values.resize(block.box.size());
        read(state, tensor.name, block.box, values);
        shards[owner - first].write(state, tensor, block.box, values);
        progress.add(block.box.size() * device::kF32Bytes);
      }
    }
    for (io::ShardWriter& shard : shards) {
      for (io::StoredBox& piece : shard.finish()) pieces.push_back(std::move(piece));
    }
  }
  return pieces;
}

}  // namespace

std::unique_ptr<io::CheckpointReader> open_to_rewrite(const fs::path& run, const fs::path& new_run) {
  const io::Pin pin = io::pin_checkpoint(run);
  const fs::path& folder = pin.folder();
  check_apart(folder, new_run);
  std::unique_ptr<io::CheckpointReader> checkpoint;
  io::with_way_out(folder, [&] { checkpoint = std::make_unique<io::CheckpointReader>(folder); });
  return checkpoint;
}

ReadBox reader_of(io::CheckpointReader& checkpoint) {
  return [&checkpoint](const auto&... arguments) {
    io::with_way_out(checkpoint.folder(), [&] { checkpoint.read(arguments...); });
  };
}

Rewrite::Rewrite(const io::CheckpointReader& checkpoint, train::RunSettings run, const fs::path& new_run)
    : checkpoint_(checkpoint), run_(std::move(run)), new_run_(new_run), plan_(run_.choose().plan), folder_(new_run) {
  run_.record(plan_);
}

int64_t Rewrite::bytes() const {
  int64_t values = 0;
  for (const Parameter& parameter : plan_.parameters) {
    const int64_t states = run_.optimizer.freezes(parameter) ? 0 : std::ssize(run_.optimizer.state_names(parameter));
    values += parameter.shape.whole().size() * (1 + states);
  }
  return values * device::kF32Bytes;
}

fs::path Rewrite::write(const ReadBox& read, std::FILE* log) {
  check_room(new_run_, bytes());
  io::Manifest manifest = train::manifest_for(run_, checkpoint_);
  manifest.ranks = plan_.layout.ranks();
  manifest.settings = run_.resolved.yaml();
  manifest.plan = parallel::plan_json(plan_, parallel::rank_bytes(plan_), train::device_name(run_.loop.device));
  manifest.tensors = plan_.tensor_shapes();

  io::RunDirectory& partial = folder_.partial();
  partial.start(manifest.settings, manifest.plan);
  copy_metrics(checkpoint_, partial.metrics_path(), log);
  if (const std::string jump = train::learning_rate_jump(run_, checkpoint_); !jump.empty()) say(log, jump);
  copy_tokenizer(checkpoint_, run_.data.tokenizer, partial.path(), log);
  train::keep_hf_files(train::find_hf_files(checkpoint_.folder(), run_.model.init_from), partial.path());
  const fs::path shards = partial.begin_checkpoint(manifest.position.step);
  ProgressBar progress(log, "copied", bytes());
  manifest.pieces = write_shards(read, plan_, run_.optimizer, shards, progress);
  seconds_ = progress.seconds();
  io::write_virtual_file(shards, manifest);
  return partial.commit_checkpoint(manifest);
}

fs::path Rewrite::commit(std::FILE* log) {
  folder_.commit();
  fs::path published = new_run_ / "checkpoints" / io::checkpoint_name(checkpoint_.manifest().position.step);
  say(log,
      fmt::format("wrote {} in {}; to carry on, run `cinch train {}` on {}", published.string(), as_duration(seconds_),
                  (new_run_ / "config.yaml").string(), counted(plan_.layout.ranks(), "rank")));
  return published;
}

}  // namespace cinch::tools
