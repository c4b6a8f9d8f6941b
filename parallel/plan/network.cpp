#include "parallel/plan/network.h"

#include <algorithm>

namespace cinch::parallel {

Network::Network(const Machine& machine, const Layout& layout)
    : machine_(machine),
      replicas_(layout.replicas),
      expert_(layout.expert),
      ranks_(layout.ranks()),
      per_node_(machine.ranks_per_node > 0 ? machine.ranks_per_node : ranks_) {}

bool Network::spans_nodes(Range ranks) const {
  for (int replica = 0; replica < std::min(replicas_, per_node_) && ranks_ > per_node_; ++replica) {
    const Range global = ranks.shifted(replica * (ranks_ / replicas_));
    if (global.begin / per_node_ != (global.end - 1) / per_node_) return true;
  }
  return false;
}

bool Network::experts_span_nodes() const {
  return ranks_ > per_node_ && per_node_ % (expert_ * (ranks_ / replicas_)) != 0;
}

// A ring leaves a node over the network adapters of all its ranks there.
Link Network::replica_link() const {
  if (!replicas_span_nodes()) return machine_.inside;
  const double adapters = machine_.traits().has_own_adapter ? std::max(1, per_node_ / (ranks_ / replicas_)) : 1;
  Link link = machine_.between;
  link.broadcast = std::min(machine_.inside.broadcast, adapters * link.broadcast);
  link.sum = std::min(machine_.inside.sum, adapters * link.sum);
  return link;
}

double Network::sum_seconds(Range ranks, const Work& sums) const {
  const auto others = static_cast<double>(ranks.size() - 1);
  if (others == 0) return 0;
  const Link& ring = link(ranks);
  return 2 * sums.calls * ring.latency + 2 * others / (others + 1) * sums.bytes / ring.sum;
}

std::array<double, kParts> Network::seconds(const Cost& cost, Range ranks) const {
  std::array<double, kParts> parts = cost.seconds;
  // On a GPU, about half of an all-to-all overlaps the experts' matmuls.
  const Link& between = experts_span_nodes() ? machine_.between : machine_.inside;
  const Work per_all_to_all{between.latency, 0,
                            (machine_.traits().overlaps_communication ? 0.5 : 1) / between.broadcast};
  for (int part = 0; part < kParts; ++part)
    parts.at(part) += sum_seconds(ranks, cost.sums.at(part)) + cost.all_to_alls.at(part).dot(per_all_to_all);
  return parts;
}

}  // namespace cinch::parallel
