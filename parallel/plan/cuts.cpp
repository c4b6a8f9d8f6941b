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

// As Chain::Sums has them.
std::vector<double> loads_of(const Layout& layout, int stage, const Network& network, CostCache& costs) {
  const Workload& work = costs.work();
  const int pipeline_rank = layout.pipeline_rank_of(stage);
  const Range ranks = layout.ranks_of(pipeline_rank);
  model::Placement placement = work.placement(layout, pipeline_rank, layout.recompute[stage]);
  const bool by_flops = layout.partition == Partition::Flops;
  if (by_flops) {
    placement.tensor_size = 1;
    placement.splits_stream = false;
  }
  const Entries& entries = costs.entries(placement);
  // A junction copies a message to and from every pipeline rank.
  const double message = static_cast<double>(placement.stream_rows().size() * work.model.width *
                                             device::size_of(work.execution.stream_dtype));
  const double junction = layout.pipeline() * work.speed.seconds[kCopy].dot({2, 0, 4 * message});

  std::vector<double> loads{0};
  for (size_t item = 0; item < entries.size(); ++item) {
    const Cost& cost = entries[item].cost;
    const bool is_junction =
        item == 0 ? layout.spreads_embedding() : item + 1 == entries.size() && layout.spreads_head();
    double seconds = is_junction ? junction : 0;
    for (const double part : network.seconds(cost, ranks)) seconds += part;
    loads.push_back(loads.back() + (by_flops ? cost.flops / static_cast<double>(ranks.size()) : seconds));
  }
  return loads;
}

// As shares of the stage's memory. They are the least that it can do with, so that cuts give way to memory only where
// recomputation cannot help.
std::vector<double> bytes_of(const Layout& layout, int stage, double memory, CostCache& costs) {
  const Workload& work = costs.work();
  std::vector<double> bytes{0};
  if (layout.partition != Partition::Time || work.machine.memory == kUnlimited) {
    bytes.resize(2 * work.model.layers() + 3);
    return bytes;
  }
  const Entries& lean = costs.entries(work.placement(layout, layout.pipeline_rank_of(stage), model::Recompute::Full));
  double scratch = 0;
  for (const CostCache::Entry& entry : lean) scratch = std::max(scratch, entry.cost.scratch);
  // The tenth that is left is for messages and the stream.
  const double room = std::max(0.9 * memory - scratch, 0.1 * memory) / layout.chunks;
  const double in_flight =
      std::min({layout.micro_batches(work.batch), layout.in_flight, layout.pipeline() - stage / layout.chunks});
  for (const auto& [cost, slices] : lean) {
    bytes.push_back(bytes.back() +
                    (parameter_bytes_of(cost, layout, work).bytes + (cost.kept - cost.referenced) * in_flight) / room);
  }
  return bytes;
}

}  // namespace

std::vector<int> choose_cuts(const Layout& layout, const Cluster& cluster, CostCache& costs) {
  const Workload& work = costs.work();
  std::vector<int> cuts;
  if (layout.partition == Partition::Even || layout.stages() == 1) {
    for (int stage = 1; stage < layout.stages(); ++stage) {
      cuts.push_back(2 * static_cast<int>(shard(work.model.layers(), layout.stages(), stage).begin));
    }
    return cuts;
  }
  const Network network(work.machine, layout);
  Chain chain{.most_bytes = 1, .bypass = layout.bypass};
  std::map<std::tuple<int64_t, bool, int, model::Recompute>, std::vector<double>> known;
  for (int stage = 0; stage < layout.stages(); ++stage) {
    const int pipeline_rank = layout.pipeline_rank_of(stage);
    const int kind = cluster.kind_of(pipeline_rank);
    const Range ranks = layout.ranks_of(pipeline_rank);
    std::vector<double>& loads = known[{ranks.size(), network.spans_nodes(ranks), kind, layout.recompute[stage]}];
    if (loads.empty()) loads = loads_of(layout, stage, network, costs.on(kind));
    chain.stages.push_back(
        {loads, bytes_of(layout, stage, cluster.memory[pipeline_rank], costs.on(kind)), pipeline_rank});
  }
  const bool interleaves = layout.partition == Partition::Time && layout.chunks > 1;
  if (!interleaves)
    chain.flows = flows_of(costs.on(cluster.kind_of(0)).entries(work.placement(layout, 0, layout.recompute[0])));

  // Where no cuts keep to the memory, these come nearest.
  std::optional<std::vector<int>> found;
  while (!(found = balanced_cuts(chain))) chain.most_bytes *= chain.most_bytes < 1.3 ? 1.05 : 2;
  cuts = std::move(*found);
  if (interleaves) balance_pipeline_ranks(chain, cuts);
  for (int& cut : cuts) --cut;  // The first item is the embedding.
  return cuts;
}

}  // namespace cinch::parallel
