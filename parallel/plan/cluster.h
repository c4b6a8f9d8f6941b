#pragma once

#include <vector>

#include "parallel/plan/costs.h"

namespace cinch::parallel {

// Replicas that run on the same kinds of rank.
struct ReplicaClass {
  std::vector<int> kinds;  // Per pipeline rank: the slowest of the ranks that must keep pace with it.
  int first = 0;
  int replicas = 0;
  double slowness = 1;    // Its time for a micro-batch, over the first class's.
  int micro_batches = 0;  // Of its first replica. Later ones may have one fewer.
};

// How a layout lies on the machine's ranks. A machine of one kind has one class.
struct Cluster {
  std::vector<ReplicaClass> classes;  // The one that can do the most comes first, and the cuts are made for it.
  std::vector<int> class_of;          // Per replica, if there are several.
  std::vector<double> memory;         // Per pipeline rank: the least that any of its ranks has for tensors.

  int kind_of(int pipeline_rank) const { return classes.front().kinds[pipeline_rank]; }
  // How many micro-batches the first class could run until all are done.
  double paced_micro_batches() const;
};

// All classes are taken to be as fast, until share_batch().
Cluster cluster_of(const Layout& layout, const Workload& work);

// Shares the micro-batches by the classes' slowness, so that the last replica ends soonest. Returns Layout::shares.
std::vector<int> share_batch(const Layout& layout, const Workload& work, Cluster& cluster);

// Of each rank.
std::vector<int> rank_kinds(const Machine& machine, int ranks);

}  // namespace cinch::parallel
