#include "parallel/plan/cluster.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/transformed.h"

namespace cinch::parallel {
namespace {

// Enough to rank the kinds.
double matmul_seconds(const Workload& work, int kind) {
  return work.speed_of(kind).seconds[kMatmul].dot({1, 1e10, 1e7});
}

double throughput_of(const ReplicaClass& one, const Layout& layout, const Workload& work) {
  double total = 0;
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank)
    total += static_cast<double>(layout.tensor[pipeline_rank]) / matmul_seconds(work, one.kinds[pipeline_rank]);
  return total * one.replicas;
}

// Sharded weights and a balance over replicas make more of them wait for one another than Layout::lockstep().
int in_lockstep(const Layout& layout, const Workload& work) {
  return work.model.balance_over_replicas ? layout.replicas : std::lcm(layout.lockstep(), layout.shard_weights);
}

}  // namespace

double Cluster::paced_micro_batches() const {
  double most = 0;
  for (const ReplicaClass& one : classes) most = std::max(most, one.slowness * one.micro_batches);
  return most;
}

// Runs of one name and speed count as the first of them.
std::vector<int> rank_kinds(const Machine& machine, int ranks) {
  std::vector<int> kinds;
  for (const Machine& run : machine.kinds) {
    const auto first = std::ranges::find_if(machine.kinds, [&](const Machine& other) {
      return other.name == run.name && other.relative_speed == run.relative_speed && other.memory == run.memory;
    });
    kinds.insert(kinds.end(), run.ranks, static_cast<int>(first - machine.kinds.begin()));
  }
  kinds.resize(ranks);
  return kinds;
}

Cluster cluster_of(const Layout& layout, const Workload& work) {
  const int micro_batches = layout.micro_batches(work.batch);
  if (work.machine.kinds.empty()) {
    return {{{std::vector<int>(layout.pipeline()), 0, layout.replicas, 1, micro_batches}},
            {},
            std::vector(layout.pipeline(), static_cast<double>(work.machine.memory))};
  }
  Cluster cluster{.memory = std::vector<double>(layout.pipeline(), INFINITY)};
  const std::vector<int> kinds = rank_kinds(work.machine, layout.ranks());
  const int team = in_lockstep(layout, work);
  std::vector<std::vector<int>> teams(layout.replicas / team, std::vector(layout.pipeline(), -1));
  auto kind = kinds.begin();
  for (int replica = 0; replica < layout.replicas; ++replica) {
    for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
      int& slowest = teams[replica / team][pipeline_rank];
      double& memory = cluster.memory[pipeline_rank];
      for (const auto end = kind + layout.tensor[pipeline_rank]; kind != end; ++kind) {
        if (slowest < 0 || matmul_seconds(work, *kind) > matmul_seconds(work, slowest)) slowest = *kind;
        memory = std::min(memory, static_cast<double>(work.machine_of(*kind).memory));
      }
    }
  }
  std::vector<ReplicaClass>& classes = cluster.classes;
  const auto class_with = [&](const std::vector<int>& own) {
    return std::ranges::find(classes, own, &ReplicaClass::kinds);
  };
  for (int index = 0; index < std::ssize(teams); ++index) {
    if (class_with(teams[index]) == classes.end()) classes.push_back({teams[index], index * team, 0, 1, micro_batches});
    class_with(teams[index])->replicas += team;
  }
  std::ranges::stable_sort(classes, std::greater(),
                           [&](const ReplicaClass& one) { return throughput_of(one, layout, work); });
  for (const std::vector<int>& own : teams)
    cluster.class_of.insert(cluster.class_of.end(), team, static_cast<int>(class_with(own) - classes.begin()));
  return cluster;
}

// Every replica gets one. Then the class that would end first gets one more for each of its replicas, while any are
// left.
std::vector<int> share_batch(const Layout& layout, const Workload& work, Cluster& cluster) {
  std::vector<ReplicaClass>& classes = cluster.classes;
  if (classes.size() == 1) return {};
  for (ReplicaClass& one : classes) one.micro_batches = 1;
  int64_t left = work.batch.sequences / layout.micro_batch * layout.context - layout.replicas;
  auto last = classes.begin();
  while (left > 0) {
    last = std::ranges::min_element(classes, {},
                                    [](const ReplicaClass& one) { return one.slowness * (one.micro_batches + 1); });
    ++last->micro_batches;
    left -= last->replicas;
  }
  std::vector<int> shares = transformed(cluster.class_of, [&](int index) { return classes[index].micro_batches; });
  // Both counts are multiples of Layout::lockstep(), so expert and context groups stay level.
  for (int replica = layout.replicas - 1; left < 0; --replica) {
    if (cluster.class_of[replica] != last - classes.begin()) continue;
    --shares[replica];
    ++left;
  }
  return shares;
}

}  // namespace cinch::parallel
