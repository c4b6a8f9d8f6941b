#include "parallel/plan/network.h"

#include <algorithm>
#include <cmath>

#include "parallel/plan/buckets.h"

namespace cinch::parallel {
namespace {

// Some ranks, or those any multiple of `period` further on.
bool any_spans_nodes(Range ranks, int64_t period, int job, int per_node) {
  for (int count = 0; count < per_node && job > per_node && ranks.end <= job; ++count, ranks = ranks.shifted(period)) {
    if (ranks.begin / per_node != (ranks.end - 1) / per_node) return true;
  }
  return false;
}

}  // namespace

Network::Network(const Machine& machine, const Layout& layout)
    : machine_(machine),
      replicas_(layout.replicas),
      expert_(layout.expert),
      context_(layout.context),
      ranks_(layout.ranks()),
      per_node_(machine.ranks_per_node > 0 ? machine.ranks_per_node : ranks_) {}

bool Network::spans_nodes(Range ranks) const { return any_spans_nodes(ranks, ranks_ / replicas_, ranks_, per_node_); }

bool Network::experts_span_nodes() const {
  return ranks_ > per_node_ && per_node_ % (expert_ * (ranks_ / replicas_)) != 0;
}

Network::Spread Network::spread_of(const distributed::Group& group) const {
  Spread spread{std::ssize(group)};
  for (size_t i = 1; i < group.size(); ++i) spread.nodes += group[i] / per_node_ != group[i - 1] / per_node_ ? 1 : 0;
  if (spread.nodes > 1 || group.size() < 2) return spread;
  // Groups like it follow one another at a distance of so many ranks.
  const int each = ranks_ / replicas_;
  const int64_t period =
      each * round_up(group.back() / each - group.front() / each + 1, std::max(1, (group[1] - group[0]) / each));
  const int64_t first = group.front() % period;
  if (any_spans_nodes({first, first + group.back() - group.front() + 1}, period, ranks_, per_node_)) spread.nodes = 2;
  return spread;
}

Network::Spread Network::spread_of(int64_t count, int64_t step) const {
  const int64_t period = count * step * (ranks_ / replicas_);
  const bool spans = any_spans_nodes({0, period}, period, ranks_, per_node_);
  return {count, std::min(count, std::max<int64_t>(spans ? 2 : 1, ceil_div(period, per_node_)))};
}

Network::Spread Network::spread_of_tensor(Range ranks) const {
  return {ranks.size(), spans_nodes(ranks) ? std::max<int64_t>(2, ceil_div(ranks.size(), per_node_)) : 1};
}

// A ring leaves a node over the network adapters of all its members there.
Link Network::link_of(Spread spread) const {
  if (spread.nodes == 1) return machine_.inside;
  const auto adapters = static_cast<double>(machine_.traits().has_own_adapter ? spread.members / spread.nodes : 1);
  Link link = machine_.between;
  link.broadcast = std::min(machine_.inside.broadcast, adapters * link.broadcast);
  link.sum = std::min(machine_.inside.sum, adapters * link.sum);
  return link;
}

// Within a node, members reach one another directly or through the switch. Between nodes a collective takes a ring, or
// steps that double their reach where that is quicker: a tree for an all-reduce, and otherwise PAT, which NCCL runs
// only with one member on each node. A hop within a running ring costs a quarter of a message's latency, as in NCCL's
// tuning.
double Network::seconds(Kind kind, Spread spread, double bytes) const {
  if (spread.members == 1) return 0;
  const Link link = link_of(spread);
  const Link& direct = spread.nodes == 1 ? machine_.inside : machine_.between;
  const auto nodes = static_cast<double>(spread.nodes);
  const double inner_hops = static_cast<double>(spread.members - spread.nodes) * machine_.inside.latency / 4;
  const double ring = spread.nodes == 1 ? link.latency : link.latency * (1 + (nodes - 1) / 4) + inner_hops;
  const double tree = std::min(ring, link.latency * (1 + std::log2(nodes)) + inner_hops / nodes);
  const double latency = spread.members == spread.nodes ? tree : ring;
  const double sent = sent_share(kind, spread.members) * bytes;
  switch (kind) {
    case Kind::AllReduce:
      return 2 * tree + sent / 2 / link.sum + sent / 2 / link.broadcast;
    case Kind::AllGather:
      return latency + sent / link.broadcast;
    case Kind::ReduceScatter:
      return latency + sent / link.sum;
    case Kind::AllToAll:
      return direct.latency + sent / direct.broadcast;
    case Kind::Send:
    case Kind::Receive:
      break;
  }
  return direct.latency + sent / direct.transfer;
}

double Network::seconds(Kind kind, Spread spread, const Work& messages) const {
  return messages.calls == 0 ? 0 : messages.calls * seconds(kind, spread, messages.bytes / messages.calls);
}

std::array<double, kParts> Network::seconds(const Cost& cost, Range ranks) const {
  std::array<double, kParts> parts = cost.seconds;
  const Link& between = experts_span_nodes() ? machine_.between : machine_.inside;
  // On a GPU, up to half of the all-to-alls overlap the experts' matmuls, which are a part of all ops.
  const auto of_experts = [&](int part) {
    const double all = cost.all_to_alls.at(part).dot({between.latency, 0, 1 / between.broadcast});
    return all - (machine_.traits().overlaps_communication ? std::min(all / 2, 0.3 * cost.seconds.at(part)) : 0);
  };
  const Spread of_tensor = spread_of_tensor(ranks);
  const Spread of_context = spread_of(context_, 1);
  const auto exposed = [&](Kind kind, Spread spread, const Work& all, const Overlap& early) {
    if (all.calls == 0) return 0.0;
    const double hidden = (1 - link_of(spread).cpu_share) * seconds(kind, spread, early.messages);
    return seconds(kind, spread, all) - std::min(hidden, early.seconds);
  };
  for (int part = 0; part < kParts; ++part) {
    parts.at(part) += exposed(Kind::AllReduce, of_tensor, cost.sums.at(part), cost.early_sums.at(part)) +
                      exposed(Kind::AllGather, of_context, cost.exchanges.at(part), cost.early_exchanges.at(part)) +
                      of_experts(part);
  }
  return parts;
}

Network::BucketSeconds Network::bucket_seconds(const Cost& cost, const Layout& layout, device::DType dtype,
                                               bool of_shards) const {
  BucketSeconds total;
  const auto full = static_cast<double>(bucket_values(static_cast<int64_t>(cost.parameters) * layout.chunks, layout));
  for (const bool of_experts : {false, true}) {
    const double values = of_shards ? cost.values(of_experts) : cost.trained(of_experts);
    if (values <= 0) continue;
    const int step = of_experts ? layout.expert : 1;
    const int shards = layout.shards(of_experts);
    const Spread spread =
        of_shards ? spread_of(shards, step) : spread_of(layout.copies(of_experts) / shards, step * shards);
    const double buckets = std::ceil(values / std::max(full, cost.largest_parameters));
    const double each = values / buckets / (of_shards ? 1 : shards);
    const bool all_reduces = !of_shards && !layout.shard_optimizer;
    total.reduce += cost.trained(of_experts) / values * buckets *
                    seconds(all_reduces ? Kind::AllReduce : Kind::ReduceScatter, spread, each * device::kF32Bytes);
    if (!all_reduces)
      total.gather += buckets * seconds(Kind::AllGather, spread, each * static_cast<double>(device::size_of(dtype)));
  }
  return total;
}

// The first or the last of the messages has nothing to hide behind.
double Network::overlapped(double compute, double messages) const {
  constexpr double kExposed = 0.05;
  const Link& link = replicas_span_nodes() ? machine_.between : machine_.inside;
  return std::max(compute + std::max(link.cpu_share, kExposed) * messages, messages);
}

double sent_share(Network::Kind kind, int64_t members) {
  const double others = static_cast<double>(members - 1) / static_cast<double>(members);
  if (kind == Network::Kind::AllGather || kind == Network::Kind::ReduceScatter) return others;
  return kind == Network::Kind::AllReduce ? 2 * others : 1;
}

}  // namespace cinch::parallel
