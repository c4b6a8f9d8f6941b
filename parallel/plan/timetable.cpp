#include "parallel/plan/timetable.h"

#include <algorithm>

#include "parallel/plan/buckets.h"

namespace cinch::parallel {
namespace {

// What tells the schedules apart, beside where they put the stages.
PipelineTask task_of(const Stage& stage, const Layout& layout, bool on_gpu, int micro_batches, int first_of_layers) {
  const bool gpipe = layout.schedule == Schedule::GPipe;
  const int limit = std::min(micro_batches, gpipe ? micro_batches : layout.in_flight);
  const int number = stage.kind == Stage::Kind::Layers ? stage.number : layout.stages() - 1;
  const bool unlimited = gpipe || stage.kind == Stage::Kind::Embedding;
  const int later = std::max(layout.in_flight, layout.pipeline()) - number / layout.chunks;
  const int in_flight = unlimited ? micro_batches : std::min(layout.in_flight, later);
  return {.pipeline_rank = stage.pipeline_rank,
          .seconds = stage.seconds,
          .in_flight = std::min(in_flight, micro_batches),
          .unfinished = layout.defers_weights() && stage.seconds[kWeightGradient] > 0 ? limit : 0,
          .forward_first = gpipe,
          .urgent = stage.kind != Stage::Kind::Layers,
          .has_lanes = on_gpu,
          .has_collectives = on_gpu && (stage.ranks.size() > 1 || layout.lockstep() > 1),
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
    const int smaller = from.size() == to.size() ? -1 : from.size() < to.size() ? route.from : route.to;
    edges.push_back({route.from, route.to, link.latency + bytes / link.transfer, smaller});
  }
  return edges;
}

// Follows each pipeline rank's activations and messages through the events.
void add_activations(const Arrangement& arrangement, Timetable& result) {
  const auto held = [&](size_t route, int stage) {
    return arrangement.route_bytes[route] * arrangement.held_share(arrangement.routing.routes[route], stage);
  };
  std::vector<std::array<double, 2>> arriving(arrangement.stages.size());
  std::vector<double> sending(result.bytes.size());
  for (size_t index = 0; index < arrangement.route_bytes.size(); ++index) {
    const Route& route = arrangement.routing.routes[index];
    arriving[route.to][kForward] += held(index, route.to);
    arriving[route.from][kBackward] += held(index, route.from);
    for (const int end : {route.from, route.to}) sending[arrangement.stages[end].pipeline_rank] += held(index, end);
  }
  std::vector<double> live(result.bytes.size());
  std::vector<double> peaks(result.bytes.size());
  std::vector<int> in_flight(arrangement.stages.size());
  result.most_in_flight = in_flight;
  for (const Event& event : result.events) {
    if (event.kind == Event::Kind::Transfer) {
      const Route& route = arrangement.routing.routes[event.index];
      const int receiver = event.part == kForward ? route.to : route.from;
      live[arrangement.stages[receiver].pipeline_rank] += held(event.index, receiver);
      continue;
    }
    const Stage& stage = arrangement.stages[event.index];
    in_flight[event.index] += event.part == kForward ? 1 : event.part == kBackward ? -1 : 0;
    result.most_in_flight[event.index] = std::max(result.most_in_flight[event.index], in_flight[event.index]);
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
    result.bytes[pipeline_rank] += peaks[pipeline_rank] + 2 * sending[pipeline_rank];
}

// A rank's stages together, with a tied weight counted once.
Cost cost_on(const Arrangement& arrangement, const Workload& work, int pipeline_rank) {
  const Layout& layout = arrangement.layout;
  Cost cost;
  for (const Stage& stage : arrangement.stages) {
    if (stage.pipeline_rank == pipeline_rank) cost += stage.cost;
  }
  const bool has_both_ends = pipeline_rank == 0 && layout.pipeline_rank_of(layout.stages() - 1) == 0;
  const int64_t rows = layout.spreads_head() ? layout.vocab_rows[pipeline_rank] : has_both_ends ? work.model.vocab : 0;
  if (work.model.tie_embeddings)
    cost.parameters -= static_cast<double>(rows * work.model.width) / static_cast<double>(layout.tensor[pipeline_rank]);
  return cost;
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

// With sharded weights, two buckets of weights and two of gradients are whole at a time, with gaps between them.
double parameter_bytes(const Cost& cost, const Layout& layout, const Workload& work) {
  const auto full = static_cast<double>(bucket_values(static_cast<int64_t>(cost.parameters), layout));
  const double whole = layout.shard_weights > 1 ? std::max(full, cost.largest_parameters) + 2 * full : 0;
  return parameter_bytes_of(cost, layout, work).bytes +
         whole * static_cast<double>(device::size_of(work.execution.dtype) + device::kF32Bytes);
}

double seconds_around_passes(const Cost& cost, const Layout& layout, const Workload& work, const Network& network) {
  const auto [gather, reduce] = network.bucket_seconds(cost, layout, work.execution.dtype, false);
  const Network::BucketSeconds each_pass = network.bucket_seconds(cost, layout, work.execution.dtype, true);
  // Beside those of sharded weights, which take the same stream.
  const auto added = [&](double compute, double sharded, double messages) {
    return network.overlapped(compute, sharded + messages) - network.overlapped(compute, sharded);
  };
  const double muon = cost.muon.seconds[0] / layout.copies(false) + cost.muon.seconds[1] / layout.copies(true);
  const double messages =
      added(cost.seconds[kForward], each_pass.gather, gather) +
      added(cost.seconds[kBackward] + cost.seconds[kWeightGradient], each_pass.gather + each_pass.reduce, reduce);
  // A pipeline hides some of them while it fills and drains.
  const double passes = cost.seconds[kForward] + cost.seconds[kBackward] + cost.seconds[kWeightGradient];
  return messages - std::min(messages / 2, passes * (layout.pipeline() - 1) / layout.chunks) +
         work.speed.seconds[kUpdate].dot({1, 0, 2 * parameter_bytes_of(cost, layout, work).bytes}) +
         std::max(muon, cost.muon.longest_seconds);
}

double Timetable::peak_bytes() const { return std::ranges::max(bytes); }

Timetable make_timetable(const Arrangement& arrangement, const Workload& work, int most_micro_batches) {
  const Layout& layout = arrangement.layout;
  const Network network(work.machine, layout);
  const int micro_batches = layout.micro_batches(work.batch);
  const bool shortens = layout.schedule != Schedule::GPipe && layout.in_flight < most_micro_batches / 2;
  const int ordered = shortens ? std::min(micro_batches, most_micro_batches) : micro_batches;
  Timetable result{.bytes = std::vector<double>(layout.pipeline()), .is_whole = ordered == micro_batches};
  const auto first_of_layers = static_cast<int>(std::ranges::count_if(
      arrangement.stages, [](const Stage& stage) { return stage.kind == Stage::Kind::Embedding; }));
  for (const Stage& stage : arrangement.stages)
    result.tasks.push_back(task_of(stage, layout, work.machine.on_gpu, ordered, first_of_layers));
  result.events = order_events(result.tasks, edges_of(arrangement, network), ordered);
  add_activations(arrangement, result);

  double around = 0;
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
    Cost cost = cost_on(arrangement, work, pipeline_rank);
    cost.seconds = network.seconds(cost, layout.ranks_of(pipeline_rank));
    result.bytes[pipeline_rank] += parameter_bytes(cost, layout, work);
    around = std::max(around, seconds_around_passes(cost, layout, work, network));
  }
  const double end = std::ranges::max(result.events, {}, &Event::end).end;
  const double period = std::max(std::ranges::max(arrangement.loads()),
                                 ordered < micro_batches ? steady_period(result.events, ordered) : 0);
  for (const ReplicaClass& one : arrangement.cluster.classes)
    result.seconds = std::max(result.seconds, one.slowness * (end + period * (one.micro_batches - ordered)) + around);
  return result;
}

}  // namespace cinch::parallel
