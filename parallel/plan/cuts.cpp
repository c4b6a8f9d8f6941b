#include "parallel/plan/cuts.h"

#include <algorithm>
#include <cmath>

#include "core/transformed.h"
#include "parallel/plan/network.h"
#include "parallel/plan/routes.h"

namespace cinch::parallel {
namespace {

using Entries = std::vector<CostCache::Entry>;
using Partition = Layout::Partition;

// The routes that there would be if every item were a stage.
std::vector<Chain::Flow> flows_of(const Entries& entries) {
  const RouteTable table = derive_routes(transformed(entries, &CostCache::Entry::slices), true);
  return transformed(table.routes, [](const Route& route) {
    return Chain::Flow{route.from, route.to, static_cast<double>(route.values_per_token())};
  });
}

// Bytes are the least that the stage can do with, so that cuts give way to memory only where recomputation cannot help.
Chain::Sums sums_of(const Layout& layout, int stage, CostCache& costs) {
  const Workload& work = costs.work();
  const int pipeline_rank = layout.pipeline_rank_of(stage);
  const Range ranks = layout.ranks_of(pipeline_rank);
  const Network network(work.machine, layout);
  model::Placement placement = work.placement(layout, pipeline_rank, layout.recompute[stage]);
  const bool by_flops = layout.partition == Partition::Flops;
  if (by_flops) placement.tensor_size = 1;
  const Entries& entries = costs.entries(placement);
  const Entries& lean = work.machine.memory == kUnlimited
                            ? entries
                            : costs.entries(work.placement(layout, pipeline_rank, model::Recompute::Full));
  const double in_flight = std::min(layout.micro_batches(work.batch), layout.pipeline() - stage / layout.chunks);
  // A junction copies a message to and from every pipeline rank.
  const double message =
      static_cast<double>(placement.tokens * work.model.width * device::size_of(work.execution.stream_dtype));
  const double junction = layout.pipeline() * work.speed.seconds[kCopy].dot({2, 0, 4 * message});

  Chain::Sums sums{{0}, {0}, pipeline_rank};
  for (size_t item = 0; item < entries.size(); ++item) {
    const Cost& cost = entries[item].cost;
    const bool is_junction =
        item == 0 ? layout.spreads_embedding() : item + 1 == entries.size() && layout.spreads_head();
    double seconds = is_junction ? junction : 0;
    for (const double part : network.seconds(cost, ranks)) seconds += part;
    sums.load.push_back(sums.load.back() + (by_flops ? cost.flops / static_cast<double>(ranks.size()) : seconds));
    sums.bytes.push_back(sums.bytes.back() + parameter_bytes_of(lean[item].cost, layout, work).bytes +
                         (lean[item].cost.kept - lean[item].cost.referenced) * in_flight);
  }
  return sums;
}

}  // namespace

std::vector<int> choose_cuts(const Layout& layout, CostCache& costs) {
  const Workload& work = costs.work();
  std::vector<int> cuts;
  if (layout.partition == Partition::Even || layout.stages() == 1) {
    for (int stage = 1; stage < layout.stages(); ++stage) {
      cuts.push_back(2 * static_cast<int>(shard(work.model.layers(), layout.stages(), stage).begin));
    }
    return cuts;
  }
  const bool by_time = layout.partition == Partition::Time;
  const Entries& entries = costs.entries(work.placement(layout, 0, layout.recompute[0]));
  double scratch = 0;
  for (const CostCache::Entry& entry : entries) scratch = std::max(scratch, entry.cost.scratch);
  // The tenth that is left is for messages and the stream.
  Chain chain{
      .most_bytes = by_time ? (0.9 * static_cast<double>(work.machine.memory) - scratch) / layout.chunks : INFINITY,
      .bypass = layout.bypass};
  for (int stage = 0; stage < layout.stages(); ++stage) chain.stages.push_back(sums_of(layout, stage, costs));
  const bool interleaves = by_time && layout.chunks > 1;
  if (!interleaves) chain.flows = flows_of(entries);

  std::optional<std::vector<int>> found = balanced_cuts(chain);
  if (!found) {
    chain.most_bytes = INFINITY;
    found = balanced_cuts(chain);
  }
  cuts = std::move(*found);
  if (interleaves) balance_pipeline_ranks(chain, cuts);
  for (int& cut : cuts) --cut;  // The first item is the embedding.
  return cuts;
}

}  // namespace cinch::parallel
