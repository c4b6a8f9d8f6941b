#include "inference/inference.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/text.h"
#include "device/cpu/backend.h"
#include "io/checkpoint/pin.h"
#include "io/run/run_directory.h"
#include "train/setup/initial_weights.h"
#include "train/setup/memory.h"

namespace cinch::inference {
namespace {

using distributed::on_first_rank;
using distributed::together;

// Enough to keep a pipeline full.
constexpr int64_t kMostMicroBatchesPerRank = 8;

void check_override(const std::string& word) {
  constexpr std::array<std::string_view, 8> kAllowed{"device",
                                                     "threads",
                                                     "parallel",
                                                     "data",
                                                     "train.precision",
                                                     "train.stream_precision",
                                                     "train.micro_batch",
                                                     "train.deterministic"};
  const std::string key = word.substr(0, word.find('='));
  const auto covers = [&](std::string_view allowed) { return (key + ".").starts_with(std::string(allowed) + "."); };
  if (std::any_of(kAllowed.begin(), kAllowed.end(), covers)) return;
  throw InputError(
      "command line: {} cannot be set for a stored model; these can: device, threads, parallel.*, data.*, "
      "train.precision, train.stream_precision, train.micro_batch and train.deterministic",
      printable(key));
}

SettingsNode tree_of(const StoredModel& stored, const std::vector<std::string>& overrides) {
  SettingsNode tree = stored.settings();
  const SettingsNode* precision = tree.find("train.precision");
  const bool is_fp32 = precision != nullptr && precision->text == "fp32";
  std::erase_if(tree.children, [](const SettingsNode& node) { return node.key != "model" && node.key != "data"; });
  if (is_fp32) tree = train::with(std::move(tree), {"train.precision=fp32"});
  // Either way to hold data out replaces the other.
  const SettingsNode given = train::with({}, overrides);
  if (given.find("data.valid") != nullptr) tree = train::with(std::move(tree), {"data.split=null"});
  if (given.find("data.split") != nullptr) tree = train::with(std::move(tree), {"data.valid=null"});
  // A length that is given limits the context too.
  if (given.find("data.sequence") != nullptr) tree = train::with(std::move(tree), {"data.context=null"});
  tree = train::with(std::move(tree), overrides);
  train::EarlySettings::read(tree);  // It has the better message for a misspelt key.
  for (const std::string& word : overrides) check_override(word);
  return tree;
}

// Rank 0 names it, since the run may still be saving newer ones.
std::string newest_checkpoint(const io::fs::path& path, std::optional<io::Pin>& pin, distributed::World& world) {
  return on_first_rank(world, [&] {
    const bool is_run = world.size() > 1 && !io::list_checkpoints(path).empty();
    return (is_run ? pin.emplace(io::pin_checkpoint(path)).folder() : path).string();
  });
}

}  // namespace

Inference::Inference(const std::filesystem::path& path, const std::vector<std::string>& overrides,
                     distributed::World& world)
    : world_(world), affinities_(train::gather_affinities(world)) {
  std::optional<io::Pin> pin;
  const std::string folder = newest_checkpoint(path, pin, world);
  together(world, [&] { tree_ = tree_of(stored_.emplace(folder), overrides); });
  const train::EarlySettings early = train::EarlySettings::read(tree_);
  device_ = train::open_device(early.device, early.deterministic, affinities_, world);
  tree_ = train::with(std::move(tree_), {"device=" + device_.kind});
  together(world, [&] {
    run_ = train::RunSettings::read(tree_, world.size(), train::Purpose::Plan);
    train::check_within_window(run_.resolved, "data.sequence", run_.data.sequence);
  });
  device::cpu::use_threads(train::choose_threads(affinities_, world.rank(), run_.loop.threads).count);
}

// A batch with the same count for every rank suits any number of replicas.
train::RunSettings Inference::settings_for(const Shape& shape) const {
  const int64_t micro_batch = shape.cached_tokens > 0 ? device::kFewRows : run_.request.micro_batch.value_or(1);
  const int64_t least = world_.size() * micro_batch;
  const auto wanted = static_cast<uint64_t>(std::min(ceil_div(shape.sequences, least), kMostMicroBatchesPerRank));
  // Plain SGD has no state for the planner to find room for.
  train::RunSettings run = train::RunSettings::read(
      train::with(
          shape.cached_tokens > 0 ? train::with(tree_, {fmt::format("train.micro_batch={}", micro_batch)}) : tree_,
          {fmt::format("data.sequence={}", shape.sequence),
           fmt::format("train.batch={}", least * std::bit_ceil(wanted)), "optimizer.kind=sgd"}),
      world_.size(), train::Purpose::Plan);
  run.execution.documents = shape.documents;
  run.execution.cached_tokens = shape.cached_tokens;
  run.execution.cached_sequences = shape.cached_tokens > 0 ? shape.sequences : 1;
  return run;
}

// The search counts memory as for training, which errs on the safe side. Only the exact count may refuse.
void Inference::settle_plan(train::RunSettings run) {
  const std::vector<train::MemoryPool> pools = train::gather_pools(backend(), world_);
  const std::optional<int64_t> limit = std::exchange(run.machine.memory, std::nullopt);
  train::Site site = train::survey_site(device_, affinities_, world_);
  site.memory = limit;
  std::vector<int64_t> bytes;
  const auto plan_fits = [&] {
    int64_t own = 0;
    together(world_, [&] {
      plan_ = run.choose(site).plan;
      plan_.forward_only = true;
      own = parallel::make_rank_plan(plan_, world_.rank()).bytes();
    });
    bytes.clear();
    for (const std::string& text : world_.all_gather(std::to_string(own))) bytes.push_back(std::stoll(text));
    return train::fits(run, plan_, bytes, pools) &&
           *std::max_element(bytes.begin(), bytes.end()) <= limit.value_or(INT64_MAX);
  };
  if (plan_fits()) return;
  while (run.execution.cached_sequences > 1) {
    run.execution.cached_sequences /= 2;
    if (plan_fits()) return;
  }
  site.memory = std::min(limit.value_or(INT64_MAX), train::fair_share(run, plan_.layout, pools));
  if (plan_fits()) return;
  throw distributed::SharedError(
      kExitBadInput,
      fmt::format("the model needs {} on a rank, and {} {}; start more ranks, or lower data.sequence",
                  as_bytes(*std::max_element(bytes.begin(), bytes.end())),
                  site.memory == limit ? "parallel.memory allows" : "there is room for", as_bytes(*site.memory)));
}

// Narrower weights pass through an f32 buffer on the device, and are rounded as in training.
void Inference::read_weights() {
  device::Stream& stream = backend().stream();
  const bool rounds = plan_.execution.dtype != device::DType::F32;
  int64_t largest = 0;
  for (const parallel::Block& block : plan_.blocks) largest = std::max(largest, block.box.size());
  const device::Memory buffer = backend().allocate(rounds ? largest * device::kF32Bytes : 0, "reading weights");
  std::vector<float> values;
  for (const parallel::Block& block : plan_.blocks) {
    if (!plan_.updates(world_.rank(), block)) continue;
    values.resize(block.box.size());
    stored_->read(plan_.parameters[block.parameter].shape, block.box, values);
    const device::Tensor weights = executor_->block(block, parallel::kWeights);
    const device::Tensor wide = rounds ? device::Tensor::packed(buffer.get(), weights.rows, weights.cols) : weights;
    stream.upload(wide, values.data());
    if (rounds) stream.copy(weights, wide, 1);
  }
  stream.finish();
}

void Inference::load(const Shape& shape) {
  executor_.reset();
  train::RunSettings run;
  together(world_, [&] { run = settings_for(shape); });
  const std::vector<std::string> seen = world_.all_gather(run.resolved.yaml());
  if (std::count(seen.begin(), seen.end(), seen[0]) != world_.size()) {
    throw distributed::SharedError(
        kExitBadInput, "the ranks' settings differ; all need the same files, arguments and working directory");
  }
  settle_plan(std::move(run));
  executor_.emplace(plan_, backend(), world_, device_.connect(world_, plan_.groups.all()));
  if (plan_.execution.on_gpu && world_.size() > 1) {
    together(world_, [&] {
      executor_->warm_up_ops();
      backend().stream().finish();
    });
    executor_->warm_up_collectives();
  }
  together(world_, [&] { read_weights(); });
  executor_->all_gather_weights();
  backend().stream().finish();
}

}  // namespace cinch::inference
