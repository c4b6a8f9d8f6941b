#include "parallel/plan/stage.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "model/freeze.h"
#include "parallel/plan/cuts.h"

namespace cinch::parallel {
namespace {

using Accesses = std::vector<model::SliceAccess>;

void add_parts(Stage::Kind kind, const Layout& layout, std::vector<Stage>& stages) {
  model::VocabularyPart part{.all_ranks = 0};
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
    part.all_ranks += layout.vocab_rows[pipeline_rank] > 0 ? layout.tensor[pipeline_rank] : 0;
  }
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
    if (layout.vocab_rows[pipeline_rank] == 0) continue;
    part.rows = {part.rows.end, part.rows.end + layout.vocab_rows[pipeline_rank]};
    stages.push_back({.kind = kind, .pipeline_rank = pipeline_rank, .part = part});
    part.first_rank += layout.tensor[pipeline_rank];
  }
}

std::vector<Stage> list_stages(const Layout& layout, int64_t layers) {
  std::vector<Stage> stages;
  if (layout.spreads_embedding()) add_parts(Stage::Kind::Embedding, layout, stages);
  for (int number = 0; number < layout.stages(); ++number) {
    const Range positions{number == 0 ? -1 : layout.cuts[number - 1],
                          number + 1 == layout.stages() ? 2 * layers + 1 : layout.cuts[number]};
    stages.push_back({.pipeline_rank = layout.pipeline_rank_of(number), .number = number, .positions = positions});
  }
  if (layout.spreads_head()) {
    add_parts(Stage::Kind::Head, layout, stages);
    stages.push_back({.kind = Stage::Kind::Loss,
                      .pipeline_rank = layout.pipeline_rank_of(layout.stages() - 1),
                      .part = stages.back().part});
  }
  for (Stage& stage : stages) stage.ranks = layout.ranks_of(stage.pipeline_rank);
  return stages;
}

Accesses price_units(Stage& stage, const Layout& layout, CostCache& costs) {
  const Workload& work = costs.work();
  if (stage.kind != Stage::Kind::Layers) {
    const model::Unit unit = vocabulary_unit(stage, layout, work, 0);
    stage.cost = cost_of(unit, work);
    stage.flops = stage.kind == Stage::Kind::Head ? 2 * stage.part.rows.size() * work.model.head_width() : 0;
    return unit.slices;
  }
  model::Placement placement = work.placement(layout, stage.pipeline_rank, layout.recompute[stage.number]);
  const std::vector<CostCache::Entry>& own = costs.entries(placement);
  placement.tensor_size = 1;
  placement.splits_stream = false;
  const std::vector<CostCache::Entry>& whole = costs.entries(placement);
  Accesses accesses;
  for (int64_t item = stage.positions.begin + 1; item <= stage.positions.end; ++item) {
    stage.cost += own[item].cost;
    stage.flops += static_cast<int64_t>(whole[item].cost.flops);
    accesses.insert(accesses.end(), own[item].slices.begin(), own[item].slices.end());
  }
  return accesses;
}

// Each end copies a message once in each direction. A receiving pipeline rank that needs all of it gathers it, and a
// CPU does the receiving itself.
void price_route(const Route& route, double bytes, const Workload& work, const Network& network,
                 const std::vector<int>& kinds, Arrangement& arrangement) {
  std::vector<Stage>& stages = arrangement.stages;
  const auto copying = [&](int stage) { return work.speed_of(kinds[stages[stage].pipeline_rank]).seconds[kCopy]; };
  const bool local = stages[route.from].pipeline_rank == stages[route.to].pipeline_rank;
  for (const auto& [sender, receiver, part] :
       {std::tuple(route.from, route.to, kForward), std::tuple(route.to, route.from, kBackward)}) {
    const double sent = bytes * arrangement.held_share(route, sender);
    const double held = bytes * arrangement.held_share(route, receiver);
    const auto calls = static_cast<double>(route.ranges.size());
    stages[sender].seconds.at(part) += copying(sender).dot({calls, 0, 2 * sent});
    stages[receiver].seconds.at(part) +=
        copying(receiver).dot({calls, 0, (route.adds(part == kForward) ? 3 : 2) * held});
    if (local) continue;
    stages[receiver].seconds.at(part) +=
        (held < bytes
             ? 0
             : network.seconds(Network::Kind::AllGather, network.spread_of_tensor(stages[receiver].ranks), bytes)) +
        (work.machine.traits().overlaps_communication ? 0 : held / work.machine.inside.transfer);
  }
}

Arrangement assemble(const Layout& layout, const ReplicaClass& replicas, CostCache& costs) {
  const Workload& work = costs.work();
  const Network network(work.machine, layout);
  const auto bytes_of = [&](int64_t rows, int64_t cols, device::DType dtype) {
    return static_cast<double>(rows * cols * device::size_of(dtype));
  };
  Arrangement arrangement{layout, list_stages(layout, work.model.layers())};
  std::vector<Accesses> accesses;
  for (Stage& stage : arrangement.stages) {
    CostCache& own = costs.on(replicas.kinds[stage.pipeline_rank]);
    accesses.push_back(price_units(stage, layout, own));
    std::map<int, double> slice_bytes;
    for (const model::SliceAccess& access : accesses.back()) {
      slice_bytes[access.slice] =
          std::max(slice_bytes[access.slice], bytes_of(access.rows.size(), access.cols.end, access.dtype));
    }
    for (const auto& [slice, bytes] : slice_bytes) stage.slice_bytes += bytes;
    stage.seconds = network.seconds(stage.cost, stage.ranks);
    stage.seconds[kBackward] += own.work().speed.seconds[kCopy].dot({1, 0, stage.slice_bytes});
    if (layout.shard_weights > 1) price_sharding(stage.seconds, stage.cost, layout, own.work(), network);
  }
  arrangement.routing = derive_routes(accesses, layout.bypass);
  for (const Route& route : arrangement.routing.routes) {
    arrangement.route_bytes.push_back(bytes_of(layout.tokens_of(work.batch), route.values_per_token(), route.dtype));
    price_route(route, arrangement.route_bytes.back(), work, network, replicas.kinds, arrangement);
  }
  return arrangement;
}

double load_of(const Stage& stage, const Layout& layout) {
  return layout.partition == Layout::Partition::Flops
             ? static_cast<double>(stage.flops) / static_cast<double>(stage.ranks.size())
             : stage.total_seconds();
}

// What each further row adds to a pipeline rank's load.
double row_load(const Layout& layout, int pipeline_rank, CostCache& costs) {
  const Workload& work = costs.work();
  const int64_t degree = layout.tensor[pipeline_rank];
  if (layout.partition == Layout::Partition::Flops) return 2 * static_cast<double>(work.model.head_width()) / degree;
  constexpr int64_t kRows = 1024;
  const auto seconds = [&](int64_t rows) {
    const Stage stage{
        .kind = Stage::Kind::Head, .pipeline_rank = pipeline_rank, .part = {{0, rows * degree}, 0, degree}};
    const Cost cost = cost_of(vocabulary_unit(stage, layout, work, 0), work);
    return std::accumulate(cost.seconds.begin(), cost.seconds.end(), 0.0);
  };
  return std::max(seconds(2 * kRows) - seconds(kRows), 1e-15) / static_cast<double>(kRows * degree);
}

// The rest of a pipeline rank's load depends a little on the parts that there are, so this takes two rounds.
void fill_slack(Layout& layout, const Cluster& cluster, CostCache& costs) {
  const Workload& work = costs.work();
  const bool in_tiles = work.model.vocab >= 1024 * layout.ranks_per_replica();
  std::vector<Bin> pipeline_ranks;
  pipeline_ranks.reserve(layout.pipeline());
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
    pipeline_ranks.push_back({0, row_load(layout, pipeline_rank, costs.on(cluster.kind_of(pipeline_rank))),
                              layout.tensor[pipeline_rank] * (in_tiles ? work.execution.traits().vocab_tile : 1)});
  }
  layout.vocab_rows = water_fill(pipeline_ranks, work.model.vocab);
  for (int round = 0; round < 2; ++round) {
    for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
      pipeline_ranks[pipeline_rank].load =
          -pipeline_ranks[pipeline_rank].per_item * static_cast<double>(layout.vocab_rows[pipeline_rank]);
    }
    for (const Stage& stage : assemble(layout, cluster.classes.front(), costs).stages)
      pipeline_ranks[stage.pipeline_rank].load += load_of(stage, layout);
    // A pipeline rank that was too full for a part would have to pay for one again.
    for (int pipeline_rank = 0; pipeline_rank < layout.pipeline() && round > 0; ++pipeline_rank) {
      if (layout.vocab_rows[pipeline_rank] == 0) pipeline_ranks[pipeline_rank].load = INFINITY;
    }
    layout.vocab_rows = water_fill(pipeline_ranks, work.model.vocab);
  }
}

}  // namespace

// Every pass gathers the weights again, and the gradients are cleared and reduced for each micro-batch.
void price_sharding(std::array<double, kParts>& seconds, const Cost& cost, const Layout& layout, const Workload& work,
                    const Network& network) {
  const auto [gather, reduce] = network.bucket_seconds(cost, layout, work.execution.dtype, true);
  // A gather that queues behind a reduction holds up the pass's own collectives, and a split stream needs one at once.
  const bool has_collectives = layout.lockstep() > 1 || cost.sums[kBackward].calls > 0;
  const double stall = !has_collectives || !work.machine.on_gpu ? 0 : (layout.sequence ? 0.85 : 0.5) * reduce;
  seconds[kBackward] += stall;
  seconds[kForward] = network.overlapped(seconds[kForward], gather);
  seconds[kBackward] = network.overlapped(seconds[kBackward] + seconds[kWeightGradient], gather + reduce) -
                       seconds[kWeightGradient] +
                       work.speed.seconds[kCopy].dot({1, 0, cost.parameters * device::kF32Bytes});
}

std::vector<double> Arrangement::loads() const {
  std::vector<double> seconds(layout.pipeline());
  for (const Stage& stage : stages) seconds[stage.pipeline_rank] += stage.total_seconds();
  return seconds;
}

model::Unit vocabulary_unit(const Stage& stage, const Layout& layout, const Workload& work, int tensor_rank,
                            int replica) {
  model::Unit unit{.placement =
                       work.placement(layout, stage.pipeline_rank, model::Recompute::None, tensor_rank, replica)};
  if (stage.kind == Stage::Kind::Embedding) model::add_embedding_part(unit, work.model, stage.part);
  if (stage.kind == Stage::Kind::Head) model::add_head_part(unit, work.model, stage.part);
  if (stage.kind == Stage::Kind::Loss) model::add_loss_of_parts(unit, stage.part.all_ranks);
  model::freeze(unit, work.model);
  return unit;
}

Arrangement arrange(Layout layout, CostCache& costs) {
  Cluster cluster = cluster_of(layout, costs.work());
  if (layout.cuts.empty()) layout.cuts = choose_cuts(layout, cluster, costs);
  if (layout.vocab_rows.empty() && layout.spreads_head()) fill_slack(layout, cluster, costs);
  Arrangement arrangement = assemble(layout, cluster.classes.front(), costs);
  for (ReplicaClass& other : std::span(cluster.classes).subspan(1))
    other.slowness = std::ranges::max(assemble(layout, other, costs).loads()) / std::ranges::max(arrangement.loads());
  arrangement.layout.shares = share_batch(layout, costs.work(), cluster);
  arrangement.cluster = std::move(cluster);
  return arrangement;
}

}  // namespace cinch::parallel
