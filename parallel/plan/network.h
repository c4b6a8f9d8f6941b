#pragma once

#include <array>

#include "parallel/plan/costs.h"

namespace cinch::parallel {

// The time that messages take among the ranks of a layout.
class Network {
 public:
  Network(const Machine& machine, const Layout& layout);

  // In any replica.
  bool spans_nodes(Range ranks) const;
  bool replicas_span_nodes() const { return ranks_ > per_node_ && replicas_ > 1; }
  const Link& link(Range ranks) const { return spans_nodes(ranks) ? machine_.between : machine_.inside; }
  bool experts_span_nodes() const;
  // Among the same rank of all replicas.
  Link replica_link() const;
  // All-reduces over a tensor group.
  double sum_seconds(Range ranks, const Work& sums) const;
  // Of ops and collectives together.
  std::array<double, kParts> seconds(const Cost& cost, Range ranks) const;

 private:
  const Machine& machine_;
  int replicas_;
  int expert_;
  int ranks_;
  int per_node_;
};

}  // namespace cinch::parallel
