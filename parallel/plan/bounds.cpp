#include "parallel/plan/bounds.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "parallel/plan/network.h"
#include "parallel/plan/timetable.h"

namespace cinch::parallel {
namespace {

double sum_of(const std::array<double, kParts>& parts) { return std::accumulate(parts.begin(), parts.end(), 0.0); }

void add_times(Balance& to, const Balance& from, double share) {
  for (const auto field : {&Balance::period, &Balance::heaviest, &Balance::head, &Balance::forward, &Balance::backward,
                           &Balance::weight_gradient, &Balance::around}) {
    to.*field += share * from.*field;
  }
}

// What decides the time of its buckets and of its update.
Cost share_of(const Cost& whole, double share) {
  Cost cost = whole;
  for (double& seconds : cost.muon.seconds) seconds *= share;
  for (double& values : cost.muon.values) values *= share;
  for (double& values : cost.frozen) values *= share;
  cost.parameters *= share;
  cost.expert_parameters *= share;
  cost.largest_parameters = std::min(cost.largest_parameters, cost.parameters);
  return cost;
}

// Summed over the pipeline ranks. Whole sublayers make those unequal, and the fullest decides.
double bytes_in(const Balance& balance, int depth, double in_flight, bool defers, bool at_best) {
  const double least = balance.fixed + std::max(balance.kept, in_flight * balance.in_flight);
  if (at_best) return least;
  if (depth == 1) return 1.05 * least + balance.ends / 2;
  return least + depth * balance.largest / 2 + in_flight * (balance.in_flight / 2 + (defers ? balance.deferred : 0));
}

}  // namespace

const Bounds::Whole& Bounds::whole(const Layout& shape, int pipeline_rank, int kind, model::Recompute recompute) {
  const Workload& work = costs_.work();
  const Network network(work.machine, shape);
  const Range ranks = shape.ranks_of(pipeline_rank);
  const std::vector<CostCache::Entry>& entries =
      costs_.on(kind).entries(work.placement(shape, pipeline_rank, recompute));
  const auto [found, is_new] = wholes_.try_emplace(
      {&entries, network.spans_nodes(ranks), network.experts_span_nodes(), network.spread_of(shape.context, 1).nodes});
  auto& [cost, largest, embedding, head, balance] = found->second;
  if (!is_new) return found->second;
  double kept_before = 0;
  for (const CostCache::Entry& entry : entries) {
    const std::array<double, kParts> parts = network.seconds(entry.cost, ranks);
    // A micro-batch's activations stay while it is in the later units.
    balance.in_flight += std::exchange(kept_before, (cost += entry.cost).kept) * sum_of(parts);
    balance.deferred += entry.cost.deferred * balance.period;
    balance.period += sum_of(parts);
    balance.head = sum_of(parts);
    if (&entry == &entries.back()) break;
    if (&entry != entries.data() && entry.cost.parameters > largest.parameters) largest = entry.cost;
    balance.heaviest = std::max(balance.heaviest, sum_of(parts));
    balance.forward += parts[kForward];
    balance.backward += parts[kBackward];
    balance.weight_gradient += parts[kWeightGradient];
  }
  balance.in_flight /= balance.period;
  balance.deferred /= balance.period;
  balance.kept = cost.kept - entries.back().cost.kept;
  if (work.model.tie_embeddings) cost.parameters -= entries.front().cost.parameters;
  embedding = entries.front().cost;
  head = entries.back().cost;
  cost.largest_parameters = largest.parameters;
  cost.scratch = entries[entries.size() / 2].cost.scratch;
  return found->second;
}

// Each pipeline rank takes a share of the model that follows its speed.
Balance Bounds::balance(const Layout& shape, const std::vector<int>& kinds, model::Recompute recompute) {
  const Workload& work = costs_.work();
  const Network network(work.machine, shape);
  std::vector<std::pair<const Whole*, int>> runs;
  double rate = 0;
  for (int rank = 0; rank < shape.pipeline(); ++rank) {
    if (rank == 0 || shape.tensor[rank] != shape.tensor[rank - 1] || kinds[rank] != kinds[rank - 1])
      runs.emplace_back(&whole(shape, rank, kinds[rank], recompute), 0);
    ++runs.back().second;
    rate += 1 / runs.back().first->balance.period;
  }
  const auto bytes_of = [&](const Cost& unit) { return parameter_bytes(unit, shape, work) + unit.scratch; };
  Balance all{.heaviest = INFINITY, .head = runs.back().first->balance.head, .largest = INFINITY};
  for (const auto& [own, count] : runs) {
    const double share = 1 / (own->balance.period * rate);
    Cost cost = share_of(own->cost, share);
    // The head's part is put down to all three.
    const double scale =
        share * own->balance.period / (own->balance.forward + own->balance.backward + own->balance.weight_gradient);
    std::array parts{scale * own->balance.forward, scale * own->balance.backward, scale * own->balance.weight_gradient};
    cost.seconds = parts;
    if (shape.shard_weights > 1) price_sharding(parts, cost, shape, work, network);
    all.period += count * share * sum_of(parts);
    all.heaviest = std::min(all.heaviest, own->balance.heaviest);
    all.forward += count * share * own->balance.forward;
    all.backward += count * share * own->balance.backward;
    all.weight_gradient += count * share * own->balance.weight_gradient;
    all.around += count * share * seconds_around_passes(cost, shape, work, network);
    all.fixed += count * (parameter_bytes(cost, shape, work) + cost.scratch);
    all.kept += count * share * own->balance.kept;
    all.in_flight += count * share * own->balance.in_flight;
    all.deferred += count * share * own->balance.deferred;
    all.largest = std::min(all.largest, bytes_of(own->largest));
  }
  all.ends = std::max(bytes_of(runs.front().first->embedding), bytes_of(runs.back().first->head));
  return all;
}

Bounds::Outlook Bounds::outlook(const Layout& shape) {
  using model::Recompute;
  const Workload& work = costs_.work();
  Cluster cluster = cluster_of(shape, work);
  const std::vector<int>& kinds = cluster.classes.front().kinds;
  const std::vector<Recompute>& given = request_.recompute;
  Recompute level = given.empty() ? Recompute::None : std::ranges::min(given);
  std::vector levels{balance(shape, kinds, level)};
  for (ReplicaClass& other : std::span(cluster.classes).subspan(1))
    other.slowness = balance(shape, other.kinds, level).period / levels.front().period;
  share_batch(shape, work, cluster);
  const double memory = std::accumulate(cluster.memory.begin(), cluster.memory.end(), 0.0);
  const double in_flight = request_.in_flight.value_or(shape.pipeline());
  while (bytes_in(levels.back(), shape.pipeline(), in_flight, true, false) > memory &&
         level != (given.empty() ? Recompute::Full : std::ranges::max(given))) {
    level = more_than(level);
    levels.push_back(balance(shape, kinds, level));
  }
  return {std::move(levels), cluster.paced_micro_batches(), memory, std::ranges::max(cluster.memory)};
}

Bounds::Prospect Bounds::prospect(const Outlook& outlook, const Layout& layout, bool at_best) const {
  const double in_flight = std::min<double>(outlook.micro_batches, request_.in_flight.value_or(layout.pipeline()));
  const auto bytes = [&](const Balance& one, double count) {
    return bytes_in(one, layout.pipeline(), count, layout.defers_weights(), at_best);
  };
  const auto fits = [&](const Balance& one) { return bytes(one, in_flight) <= outlook.memory; };
  const auto level = std::find_if(outlook.levels.begin(), outlook.levels.end() - 1, fits);
  Balance balance = *level;
  // Some of the stages may recompute less than the others.
  if (level != outlook.levels.begin() && fits(*level)) {
    const double before = bytes(level[-1], in_flight);
    const double share = (before - outlook.memory) / (before - bytes(*level, in_flight));
    balance = {};
    add_times(balance, level[-1], 1 - share);
    add_times(balance, *level, share);
  }
  double most_in_flight = request_.in_flight.value_or(INT32_MAX);
  if (!fits(*level) && !request_.in_flight) {
    const double fixed = bytes(*level, 1);
    most_in_flight =
        std::max(1.0, 1 + (in_flight - 1) * (outlook.memory - fixed) / std::max(1.0, bytes(*level, in_flight) - fixed));
  }
  const Balance& lean = outlook.levels.back();
  // Cuts fall between sublayers, and only a spread head fills what they leave.
  if (!at_best && layout.pipeline() > 1) balance.period += balance.heaviest * (layout.spreads_head() ? 0.15 : 0.3);
  return {seconds(balance, layout, outlook.micro_batches, std::min(most_in_flight, outlook.micro_batches)),
          std::max(bytes(lean, request_.in_flight ? in_flight : 1) / outlook.memory,
                   std::max(lean.largest, layout.spreads_head() ? 0 : lean.ends) / outlook.most_memory)};
}

double Bounds::seconds(const Balance& balance, const Layout& layout, double micro_batches, double in_flight) const {
  const Workload& work = costs_.work();
  const int depth = layout.pipeline();
  const int stages = layout.stages();
  const bool spreads = layout.spreads_head();
  // The stream, at the model's narrowest.
  const int64_t tokens = layout.tokens_of(work.batch) / (layout.sequence ? std::ranges::max(layout.tensor) : 1);
  const auto message =
      static_cast<double>(tokens * std::ranges::min(work.model.widths) * device::size_of(work.execution.stream_dtype));
  const double copies = work.speed.seconds[kCopy].dot({5, 0, 9 * message});
  const double period = std::max({balance.period + copies * ((stages - 1.0) / depth + (spreads ? 1 : 0)),
                                  balance.heaviest, spreads ? 0 : balance.head});
  // The last pipeline rank waits for the first micro-batch, and the first for the last one's gradients, unless it has
  // weight gradients to do.
  const bool defers = layout.defers_weights();
  const double filling = balance.forward + (defers ? 0 : balance.backward + balance.weight_gradient);
  const double latency = balance.forward + balance.backward + (defers ? 0 : balance.weight_gradient) +
                         balance.head / (spreads ? depth : 1) + copies * (stages - 1);
  return balance.around + std::max(micro_batches * period + filling * (depth - 1) / stages,
                                   micro_batches / in_flight * latency + (in_flight - 1) * period / layout.chunks / 2);
}

}  // namespace cinch::parallel
