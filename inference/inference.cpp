#include "inference/inference.h"

#include <algorithm>
#include <bit>

#include "core/text.h"
#include "io/checkpoint/pin.h"
#include "io/run/run_directory.h"
#include "train/setup/memory.h"

namespace cinch::inference {
namespace {

// Enough to keep a pipeline full.
constexpr int64_t kMostMicroBatchesPerRank = 8;

void check_override(const std::string& word) {
  const std::string key = word.substr(0, word.find('='));
  for (const std::string allowed : {"device", "threads", "parallel", "data", "train.precision",
                                    "train.stream_precision", "train.micro_batch", "train.deterministic"}) {
    if ((key + ".").starts_with(allowed + ".")) return;
  }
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

}  // namespace

Inference::Inference(const std::filesystem::path& path, const std::vector<std::string>& overrides,
                     distributed::World& world)
    : world_(world) {
  std::optional<io::Pin> pin;
  // Rank 0 names the checkpoint, since the run may still be saving newer ones.
  const std::string folder = on_first_rank(world, [&] {
    const bool is_run = world.size() > 1 && !io::list_checkpoints(path).empty();
    return (is_run ? pin.emplace(io::pin_checkpoint(path)).folder() : path).string();
  });
  together(world, [&] { tree_ = tree_of(stored_.emplace(folder), overrides); });
  const train::EarlySettings early = train::EarlySettings::read(tree_);
  device_ = train::open_device(early.device, early.deterministic, world);
  tree_ = train::with_device(std::move(tree_), device_.kind);
  together(world, [&] { run_ = train::RunSettings::read(tree_, world.size(), train::Purpose::Plan); });
  device_.use_threads(world.rank(), run_.loop.threads);
}

// A batch with the same count for every rank suits any number of replicas.
train::RunSettings Inference::settings_for(const Shape& shape) const {
  const int64_t micro_batch = shape.cached_tokens > 0 ? device::kFewRows : run_.request.micro_batch.value_or(1);
  const int64_t least = world_.size() * micro_batch;
  const auto wanted = static_cast<uint64_t>(std::min(ceil_div(shape.sequences, least), kMostMicroBatchesPerRank));
  std::vector<std::string> sizes{fmt::format("data.sequence={}", shape.sequence),
                                 fmt::format("train.batch={}", least * std::bit_ceil(wanted))};
  if (shape.cached_tokens > 0) sizes.push_back(fmt::format("train.micro_batch={}", micro_batch));
  auto run = train::RunSettings::read(train::with(tree_, sizes), world_.size(), train::Purpose::Plan);
  run.forward_only = true;
  run.execution.documents = shape.documents;
  run.execution.cached_tokens = shape.cached_tokens;
  run.execution.cached_sequences = shape.cached_tokens > 0 ? shape.sequences : 1;
  return run;
}

void Inference::load(const Shape& shape) {
  executor_.reset();
  train::RunSettings run;
  together(world_, [&] { run = settings_for(shape); });
  require_same(world_, run.resolved.yaml(),
               "the ranks' settings differ; all need the same files, arguments and working directory");
  train::FittedPlan fitted = train::fit_plan(run, device_, world_);
  plan_ = std::move(fitted.plan);
  executor_.emplace(plan_, backend(), world_, std::move(fitted.communicator));
  if (plan_.execution.on_gpu && world_.size() > 1) train::warm_up(*executor_, backend().stream(), world_);
  together(world_, [&] {
    executor_->load_weights([&](const Parameter& parameter, const Box& box, std::span<float> values) {
      stored_->read(parameter.shape, box, values);
    });
  });
}

}  // namespace cinch::inference
