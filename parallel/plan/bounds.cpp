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

// Summed over the pipeline ranks.
double least_bytes(const Balance& balance, double in_flight) {
  return balance.fixed + std::max(balance.kept, in_flight * balance.in_flight);
}

// Whole sublayers make the pipeline ranks unequal, and the fullest decides.
double likely_bytes(const Balance& balance, int depth, double in_flight, bool defers) {
  const double least = least_bytes(balance, in_flight);
  if (depth == 1) return 1.05 * least + balance.ends / 2;
  // Weight gradients pile up where there are enough micro-batches in flight to keep the ranks busy.
  const double deferred = defers ? 0.2 * in_flight + std::max(0.0, in_flight - depth) : 0;
  return least + depth * balance.largest / 2 + in_flight * balance.in_flight / 2 + deferred * balance.deferred;
}

// Some units cannot be cut.
double fullness(const Bounds::Outlook& outlook, const Balance& balance, const Layout& layout, double bytes) {
  return std::max(bytes / outlook.memory,
                  std::max(balance.largest, layout.spreads_head() ? 0 : balance.ends) / outlook.most_memory);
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

Bounds::Outlook Bounds::outlook(const Layout& shape, int in_flight_per_rank) {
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
  const double in_flight = request_.in_flight.value_or(in_flight_per_rank * shape.pipeline());
  while (likely_bytes(levels.back(), shape.pipeline(), in_flight, true) > memory &&
         level != (given.empty() ? Recompute::Full : std::ranges::max(given))) {
    level = more_than(level);
    levels.push_back(balance(shape, kinds, level));
  }
  const Link& link = Network(work.machine, shape).link({0, shape.ranks_per_replica()});
  const int64_t bytes = shape.tokens_of(work.batch) * work.model.width * device::size_of(work.execution.stream_dtype);
  return {
      std::move(levels), cluster.paced_micro_batches(), memory, std::ranges::max(cluster.memory),
      link.latency + static_cast<double>(bytes) / static_cast<double>(std::ranges::min(shape.tensor)) / link.transfer};
}

Bounds::Prospect Bounds::bound(const Outlook& outlook, const Layout& layout, std::optional<int> limit) const {
  // A limit above the pipeline's depth need not be reached.
  const double in_flight =
      std::min<double>(outlook.micro_batches, std::min(limit.value_or(INT32_MAX), layout.pipeline()));
  const auto fits = [&](const Balance& one) { return least_bytes(one, in_flight) <= outlook.memory; };
  const auto level = std::find_if(outlook.levels.begin(), outlook.levels.end() - 1, fits);
  Balance balance = *level;
  // Some of the stages may recompute less than the others.
  if (level != outlook.levels.begin() && fits(*level)) {
    const double before = least_bytes(level[-1], in_flight);
    const double share = (before - outlook.memory) / (before - least_bytes(*level, in_flight));
    balance = {};
    add_times(balance, level[-1], 1 - share);
    add_times(balance, *level, share);
  }
  double most_in_flight = limit.value_or(INT32_MAX);
  if (!fits(*level) && !limit) most_in_flight = std::max(1.0, (outlook.memory - level->fixed) / level->in_flight);
  const Balance& lean = outlook.levels.back();
  return {seconds(balance, layout, outlook.micro_batches, std::min(most_in_flight, outlook.micro_batches), {}),
          fullness(outlook, lean, layout, least_bytes(lean, limit ? in_flight : 1))};
}

std::array<Bounds::Prospect, 2> Bounds::guess(const Outlook& outlook, const Layout& layout,
                                              std::optional<int> limit) const {
  const auto with = [&](const Balance& balance, int fewest_in_flight) {
    const auto in_flight = [&](int otherwise) {
      return std::min<double>(outlook.micro_batches, limit.value_or(otherwise));
    };
    const double bytes = likely_bytes(balance, layout.pipeline(), in_flight(fewest_in_flight), layout.defers_weights());
    return Prospect{
        seconds(balance, layout, outlook.micro_batches, in_flight(INT32_MAX), likely_delays(outlook, balance, layout)),
        fullness(outlook, balance, layout, bytes)};
  };
  return {with(outlook.levels.front(), layout.pipeline()), with(outlook.levels.back(), 1)};
}

// The figures are rough fits to the timetables of drawn jobs. They only order the search.
Bounds::Delays Bounds::likely_delays(const Outlook& outlook, const Balance& balance, const Layout& layout) const {
  if (layout.pipeline() == 1) return {};
  const bool spreads = layout.spreads_head();
  // Cuts fall between sublayers, and only a spread head fills what they leave.
  Delays delays{balance.heaviest * (spreads ? 0.25 : 0.45) + outlook.transfer * (layout.chunks + (spreads ? 3 : 0)),
                2 * (layout.stages() - 1) * outlook.transfer, 8};
  if (!costs_.work().machine.on_gpu || !layout.has_collectives()) return delays;
  // Messages and collectives wait for one another.
  delays.period += balance.period * (0.06 * std::log2(layout.chunks) + (spreads ? 0.1 : 0));
  delays.latency += balance.period * 0.15 * (layout.pipeline() - 1);
  delays.sharpness = 3;
  return delays;
}

double Bounds::seconds(const Balance& balance, const Layout& layout, double micro_batches, double in_flight,
                       const Delays& delays) const {
  const Workload& work = costs_.work();
  const int depth = layout.pipeline();
  const int stages = layout.stages();
  const bool spreads = layout.spreads_head();
  // The stream, at the model's narrowest.
  const int64_t tokens = layout.tokens_of(work.batch) / (layout.sequence ? std::ranges::max(layout.tensor) : 1);
  const auto message =
      static_cast<double>(tokens * std::ranges::min(work.model.widths) * device::size_of(work.execution.stream_dtype));
  const double copies = work.speed.seconds[kCopy].dot({5, 0, 9 * message});
  const double period =
      std::max({balance.period + delays.period + copies * ((stages - 1.0) / depth + (spreads ? 1 : 0)),
                balance.heaviest, spreads ? 0 : balance.head});
  // The last pipeline rank waits for the first micro-batch, and the first for the last one's gradients, unless it has
  // weight gradients to do.
  const bool defers = layout.defers_weights();
  const double filling = balance.forward + (defers ? 0 : balance.backward + balance.weight_gradient);
  const double latency = balance.forward + balance.backward + (defers ? 0 : balance.weight_gradient) +
                         balance.head / (spreads ? depth : 1) + copies * (stages - 1) + delays.latency;
  const double busy = micro_batches * period + filling * (depth - 1) / stages + delays.latency;
  const double waiting = micro_batches / in_flight * latency + (in_flight - 1) * period / layout.chunks / 2;
  const double p = delays.sharpness;
  return balance.around +
         (p == 0 ? std::max(busy, waiting) : std::pow(std::pow(busy, p) + std::pow(waiting, p), 1 / p));
}

}  // namespace cinch::parallel
