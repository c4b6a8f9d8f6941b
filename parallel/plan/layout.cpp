#include "parallel/plan/layout.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/box.h"
#include "core/error.h"
#include "core/text.h"

namespace cinch::parallel {
namespace {

using model::ModelSettings;
using Partition = Layout::Partition;

// Bounds the length of a rank's list of actions.
constexpr int64_t kMaxLayerPasses = 1 << 20;

void read_partition(Settings& settings, const ModelSettings& model, Layout& layout) {
  const std::string key = "parallel.partition";
  if (!settings.is_list(key)) {
    const std::string rule = settings.choice(key, {"balanced", "even"}, ", or a list of cuts such as [4, 11.5]");
    layout.partition = rule == "even" ? Partition::Even : Partition::Balanced;
    return;
  }
  layout.partition = Partition::Given;
  for (const double cut : settings.reals(key, {.max = static_cast<double>(model.layers())})) {
    const int position = static_cast<int>(2 * cut);
    if (position != 2 * cut || (!layout.cuts.empty() && position <= layout.cuts.back())) {
      settings.refuse(key, "cuts must increase, in whole or half layers, such as [4, 11.5, 37]");
    }
    layout.cuts.push_back(position);
  }
}

// Every share needs a head, a column of every MLP and a row of the vocabulary.
void check_degree(const Settings& settings, const ModelSettings& model, int64_t degree) {
  const std::pair<int64_t, const char*> limit = std::min(
      {std::pair(model.heads, "model.heads"), std::pair(model.vocab, "model.vocab"),
       std::pair(*std::min_element(model.inners.begin(), model.inners.end()), "the smallest MLP's inner size")},
      [](const auto& a, const auto& b) { return a.first < b.first; });
  if (degree <= limit.first) return;
  settings.refuse("parallel.tensor", fmt::format("{} is {}, too few to split {} ways; use a degree of at most {}",
                                                 limit.second, limit.first, degree, limit.first));
}

// The fewest stages whose replicas can share the micro-batches: replicas wait for each other least.
int64_t choose_stages(int64_t groups, int64_t micro_batches, int64_t most_stages) {
  const int64_t stages = groups / std::gcd(groups, micro_batches);
  return stages <= most_stages ? stages : 1;
}

void read_degrees(Settings& settings, const ModelSettings& model, const Batch& batch, std::optional<int> ranks,
                  Layout& layout) {
  const bool per_stage = settings.is_list("parallel.tensor");
  layout.tensor = per_stage ? settings.integers("parallel.tensor", {.max = kMaxRanks})
                            : std::vector{settings.integer("parallel.tensor", {.max = kMaxRanks}, 1)};
  if (layout.tensor.empty()) settings.refuse("parallel.tensor", "expected a number, or a list with one per stage");
  for (const int64_t degree : layout.tensor) check_degree(settings, model, degree);

  const bool even = layout.partition == Partition::Even;
  const int64_t most_stages = even ? model.layers() : 2 * model.layers() + 2;
  const int64_t groups = std::max<int64_t>(1, ranks.value_or(1) / layout.tensor[0]);
  const int64_t implied = layout.partition == Partition::Given ? std::ssize(layout.cuts) + 1
                          : per_stage                          ? layout.stages()
                                      : choose_stages(groups, batch.micro_batches(), most_stages);
  const int64_t stages = settings.integer("parallel.pipeline", {}, implied);
  if (stages > most_stages) {
    settings.refuse("parallel.pipeline",
                    fmt::format("model.layers = {} gives at most {}{}", model.layers(), counted(most_stages, "stage"),
                                even ? " under partition: even" : ""));
  }
  if (layout.partition == Partition::Given && std::ssize(layout.cuts) + 1 != stages) {
    settings.refuse("parallel.partition",
                    fmt::format("parallel.pipeline = {} needs {}", stages, counted(stages - 1, "cut")));
  }
  if (per_stage && layout.stages() != stages) {
    settings.refuse("parallel.tensor",
                    fmt::format("give one number, or one for each of the {}", counted(stages, "stage")));
  }
  layout.tensor.resize(stages, int64_t{layout.tensor[0]});
}

void count_replicas(const Settings& settings, const Batch& batch, std::optional<int> given_ranks, Layout& layout) {
  const int group = layout.ranks_per_replica();
  const int ranks = given_ranks.value_or(group);
  if (ranks % group != 0 || group > kMaxRanks) {
    throw InputError(
        "parallel.pipeline = {} with parallel.tensor = {} takes {} per replica, but the job has {}; start a "
        "multiple of that (mpirun -n {}, or --ranks for cinch plan), or change those settings",
        layout.stages(), settings.resolved().find("parallel.tensor").value_or("1"), counted(group, "rank"), ranks,
        round_up(ranks, group));
  }
  layout.replicas = ranks / group;
  const int64_t multiple = batch.micro_batch * layout.replicas;
  if (batch.sequences % multiple != 0) {
    settings.refuse(
        "train.batch",
        fmt::format("must be a multiple of {}: train.micro_batch = {} on each of {} (the {} over the {} that "
                    "parallel.pipeline and parallel.tensor take); try {}, or another layout",
                    multiple, batch.micro_batch, counted(layout.replicas, "replica"), counted(ranks, "rank"), group,
                    round_up(batch.sequences, multiple)));
  }
}

void check_sizes(const Settings& settings, const ModelSettings& model, const Batch& batch, const Layout& layout) {
  const int64_t widest = std::max(model.width, *std::max_element(model.widths.begin(), model.widths.end()));
  if (batch.micro_batch * batch.sequence > INT32_MAX / widest) {
    settings.refuse("train.micro_batch",
                    "times data.sequence and the widest layer must stay under 2^31; lower one of them");
  }
  if (batch.micro_batches() / layout.replicas * model.layers() > kMaxLayerPasses) {
    settings.refuse("train.batch", fmt::format("gives a replica over {} micro-batches, the limit for {}; raise "
                                               "train.micro_batch, or use more replicas",
                                               kMaxLayerPasses / model.layers(), counted(model.layers(), "layer")));
  }
}

}  // namespace

int Layout::ranks_per_replica() const {
  return static_cast<int>(std::accumulate(tensor.begin(), tensor.end(), int64_t{0}));
}

Keys Layout::keys() {
  return {"parallel.pipeline", "parallel.tensor", "parallel.expert", "parallel.partition",      "parallel.cost",
          "parallel.schedule", "parallel.bypass", "parallel.vocab",  "parallel.shard_optimizer"};
}

Layout Layout::read(Settings& settings, const ModelSettings& model, const Batch& batch, std::optional<int> ranks) {
  Layout layout;
  read_partition(settings, model, layout);
  read_degrees(settings, model, batch, ranks, layout);
  layout.bypass = settings.flag("parallel.bypass", true);
  settings.choice("parallel.schedule", {"1f1b"});
  settings.choice("parallel.cost", {"auto", "flops"});
  settings.choice("parallel.expert", {"1"});
  if (settings.flag("parallel.vocab", false)) settings.refuse("parallel.vocab", "this release supports only false");
  if (!settings.flag("parallel.shard_optimizer", true)) {
    settings.refuse("parallel.shard_optimizer",
                    "this release always shards it, which changes no result; remove the key");
  }
  count_replicas(settings, batch, ranks, layout);
  check_sizes(settings, model, batch, layout);
  return layout;
}

}  // namespace cinch::parallel
