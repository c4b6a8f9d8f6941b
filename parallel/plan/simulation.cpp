#include "parallel/plan/simulation.h"

#include <algorithm>

#include "parallel/plan/muon.h"
#include "parallel/plan/network.h"
#include "parallel/plan/recorder.h"

namespace cinch::parallel {
namespace {

// What tells the schedules apart, beside where they put the stages.
PipelineTask task_of(const Stage& stage, const Layout& layout, int micro_batches, int first_of_layers) {
  const bool gpipe = layout.schedule == Schedule::GPipe;
  const int limit = std::min(micro_batches, gpipe ? micro_batches : layout.in_flight);
  const int number = stage.kind == Stage::Kind::Layers ? stage.number : layout.stages() - 1;
  const bool unlimited = gpipe || stage.kind == Stage::Kind::Embedding;
  const int in_flight = unlimited ? micro_batches : std::max(1, layout.in_flight - number / layout.chunks);
  return {.pipeline_rank = stage.pipeline_rank,
          .seconds = stage.seconds,
          .in_flight = std::min(in_flight, micro_batches),
          .unfinished = layout.defers_weights() && stage.seconds[kWeightGradient] > 0 ? limit : 0,
          .forward_first = gpipe,
          .urgent = stage.kind != Stage::Kind::Layers,
          .paced_by = stage.kind == Stage::Kind::Embedding ? first_of_layers : -1};
}

// The ranks of the smaller pipeline rank each carry a shard.
std::vector<Edge> edges_of(const Arrangement& arrangement, const Network& network) {
  std::vector<Edge> edges;
  for (const Route& route : arrangement.routing.routes) {
    const Range from = arrangement.stages[route.from].ranks;
    const Range to = arrangement.stages[route.to].ranks;
    const Link& link = network.link({std::min(from.begin, to.begin), std::max(from.end, to.end)});
    const double bytes = arrangement.route_bytes[edges.size()] / static_cast<double>(std::min(from.size(), to.size()));
    edges.push_back({route.from, route.to, link.latency + bytes / link.transfer});
  }
  return edges;
}

// Follows each pipeline rank's activations and messages through the events.
void add_activations(const Arrangement& arrangement, Simulation& result) {
  std::vector<std::array<double, 2>> arriving(arrangement.stages.size());
  std::vector<double> sending(result.pipeline_ranks.size());
  for (size_t index = 0; index < arrangement.route_bytes.size(); ++index) {
    const Route& route = arrangement.routing.routes[index];
    arriving[route.to][kForward] += arrangement.route_bytes[index];
    arriving[route.from][kBackward] += arrangement.route_bytes[index];
    for (const int end : {route.from, route.to})
      sending[arrangement.stages[end].pipeline_rank] += arrangement.route_bytes[index];
  }
  std::vector<double> live(result.pipeline_ranks.size());
  std::vector<double> peaks(result.pipeline_ranks.size());
  for (const Event& event : result.events) {
    if (event.kind == Event::Kind::Transfer) {
      const Route& route = arrangement.routing.routes[event.index];
      live[arrangement.stages[event.part == kForward ? route.to : route.from].pipeline_rank] +=
          arrangement.route_bytes[event.index];
      continue;
    }
    const Stage& stage = arrangement.stages[event.index];
    const double deferred = result.tasks[event.index].unfinished > 0 ? stage.cost.deferred : 0;
    const double change = event.part == kForward    ? stage.cost.kept
                          : event.part == kBackward ? deferred - stage.cost.kept
                                                    : -deferred;
    double& bytes = live[stage.pipeline_rank];
    peaks[stage.pipeline_rank] =
        std::max(peaks[stage.pipeline_rank], bytes + std::max(change, 0.0) + stage.cost.scratch + stage.slice_bytes);
    bytes += change - (event.part == kWeightGradient ? 0 : arriving[event.index].at(event.part));
  }
  // Two messages of each route may be on their way out.
  for (size_t pipeline_rank = 0; pipeline_rank < peaks.size(); ++pipeline_rank)
    result.pipeline_ranks[pipeline_rank].bytes += peaks[pipeline_rank] + 2 * sending[pipeline_rank];
}

// A matrix is never divided, so the work is even only where each rank has several. The memory is that of the passes,
// which are over by then.
void add_muon(const MuonCost& cost, const Layout& layout, const Network& network, int pipeline_rank,
              Simulation::PipelineRank& own) {
  const Range ranks = layout.ranks_of(pipeline_rank);
  const double values = std::max(per_replica(cost.values, layout), cost.largest_values);
  const double in_round = std::min(values, kMatricesPerRound * cost.largest_values);
  own.muon = std::max(per_replica(cost.seconds, layout), cost.longest_seconds);
  if (ranks.size() > 1) {
    // Both ways, a rank sends its blocks and receives the others', but for those that it works on itself.
    const double crossing = 2 * values * device::kF32Bytes * (1 - 1 / static_cast<double>(ranks.size()));
    own.muon += 2 * values / in_round * network.link(ranks).latency + crossing / network.link(ranks).broadcast;
  }
  if (!layout.shard_optimizer && layout.replicas > 1) {
    const double shared = cost.values[0] + (layout.replicas > layout.expert ? cost.values[1] : 0);
    own.muon += shared * device::kF32Bytes / network.replica_link().broadcast;
  }
  own.update += own.muon;
  const double gathered = ranks.size() > 1 ? 1.5 * in_round * device::kF32Bytes : 0;  // Half come by way of a copy.
  own.bytes =
      std::max(own.bytes, gathered + cost.scratch * std::min<double>(kScratchMatrices, values / cost.largest_values));
}

// What follows the passes. On a GPU, reductions overlap the last pass that adds to the gradients.
void add_update(const Arrangement& arrangement, const Workload& work, const Network& network, int pipeline_rank,
                Simulation& result) {
  const Layout& layout = arrangement.layout;
  Simulation::PipelineRank& own = result.pipeline_ranks[pipeline_rank];
  double hidden = 0;
  Cost cost;
  for (const Stage& stage : arrangement.stages) {
    if (stage.pipeline_rank != pipeline_rank) continue;
    cost += stage.cost;
    hidden += stage.seconds[kWeightGradient] + (layout.defers_weights() ? 0 : stage.seconds[kBackward]);
  }
  const int first = layout.pipeline_rank_of(0);
  const int last = layout.pipeline_rank_of(layout.stages() - 1);
  const int64_t tied_rows = !work.model.tie_embeddings                        ? 0
                            : layout.spreads_head()                           ? layout.vocab_rows[pipeline_rank]
                            : pipeline_rank == first || pipeline_rank == last ? work.model.vocab
                                                                              : 0;
  const double tied =
      static_cast<double>(tied_rows * work.model.width) / static_cast<double>(layout.tensor[pipeline_rank]);
  const bool tied_here = layout.spreads_head() || first == last;
  cost.parameters -= tied_here ? tied : 0;
  const ParameterBytes parameter_bytes = own.parameter_bytes = parameter_bytes_of(cost, layout, work);
  const double shared = std::max(parameter_bytes.shared, tied_here ? 0 : tied);
  const Link link = layout.replicas > 1 ? network.replica_link() : network.link({0, layout.ranks_per_replica()});
  const double gradient_bytes = shared * device::kF32Bytes * (layout.shard_optimizer ? 1 : 2);

  const double ring = shared > 0 ? link.latency * layout.replicas : 0;
  const double reduce = ring + gradient_bytes / link.sum;
  own.reduce = work.machine.traits().overlaps_communication ? std::max(reduce - 0.9 * hidden, 0.1 * reduce) : reduce;
  const double traffic = parameter_bytes.updated * update_bytes(work.optimizer_copies, work.execution.dtype) +
                         parameter_bytes.held * device::kF32Bytes;
  own.update = work.speed.seconds[kUpdate].dot({1, 0, traffic});  // With clearing the gradients.
  own.all_gather = layout.shard_optimizer
                       ? ring + shared * static_cast<double>(device::size_of(work.execution.dtype)) / link.broadcast
                       : 0;
  if (cost.muon.largest_values > 0) add_muon(cost.muon, layout, network, pipeline_rank, own);
  own.bytes += parameter_bytes.bytes;
}

// The time between micro-batches in the middle of a step.
double steady_period(const std::vector<Event>& events, int micro_batches) {
  std::array<double, 2> ends{};
  for (const Event& event : events) {
    if (event.part != kBackward) continue;
    if (event.micro == micro_batches / 4) ends[0] = event.end;
    if (event.micro == micro_batches / 4 + micro_batches / 2) ends[1] = event.end;
  }
  const int between = micro_batches / 2;
  return (ends[1] - ends[0]) / between;
}

}  // namespace

double Simulation::peak_bytes() const { return std::ranges::max(pipeline_ranks, {}, &PipelineRank::bytes).bytes; }

Simulation simulate(const Arrangement& arrangement, const Workload& work, int most_micro_batches) {
  const Layout& layout = arrangement.layout;
  const Network network(work.machine, layout);
  const int micro_batches = layout.micro_batches(work.batch);
  const bool shortens = layout.schedule != Schedule::GPipe && layout.in_flight < most_micro_batches / 2;
  const int simulated = shortens ? std::min(micro_batches, most_micro_batches) : micro_batches;
  Simulation result{.pipeline_ranks = std::vector<Simulation::PipelineRank>(layout.pipeline())};
  const auto first_of_layers = static_cast<int>(std::ranges::count_if(
      arrangement.stages, [](const Stage& stage) { return stage.kind == Stage::Kind::Embedding; }));
  double period = 0;
  for (const Stage& stage : arrangement.stages) {
    result.tasks.push_back(task_of(stage, layout, simulated, first_of_layers));
    result.pipeline_ranks[stage.pipeline_rank].passes += stage.total_seconds() * micro_batches;
    period = std::max(period, result.pipeline_ranks[stage.pipeline_rank].passes / micro_batches);
  }
  result.events = order_events(result.tasks, edges_of(arrangement, network), simulated);
  if (simulated < micro_batches) period = std::max(period, steady_period(result.events, simulated));
  for (const Event& event : result.events) {
    if (event.kind != Event::Kind::Pass) continue;
    result.pipeline_ranks[arrangement.stages[event.index].pipeline_rank].end =
        event.end + period * (micro_batches - simulated);
  }
  add_activations(arrangement, result);

  double busy = 0;
  double closing = 0;
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
    add_update(arrangement, work, network, pipeline_rank, result);
    const Simulation::PipelineRank& own = result.pipeline_ranks[pipeline_rank];
    result.update_start = std::max(result.update_start, own.end + own.reduce);
    closing = std::max(closing, own.update + own.all_gather);
    busy += static_cast<double>(layout.tensor[pipeline_rank]) * (own.passes + own.update);
  }
  result.seconds = result.update_start + closing;
  result.bubble = std::max(0.0, 1 - busy / (result.seconds * layout.ranks_per_replica()));
  return result;
}

}  // namespace cinch::parallel
