#pragma once

#include <array>

#include "distributed/communicator.h"
#include "parallel/plan/costs.h"

namespace cinch::parallel {

// The time that messages take among the ranks of a layout.
class Network {
 public:
  using Kind = distributed::Collective::Kind;

  // How the members of a collective lie.
  struct Spread {
    int64_t members = 1;
    int64_t nodes = 1;
  };

  Network(const Machine& machine, const Layout& layout);

  // In any replica.
  bool spans_nodes(Range ranks) const;
  bool replicas_span_nodes() const { return ranks_ > per_node_ && replicas_ > 1; }
  const Link& link(Range ranks) const { return spans_nodes(ranks) ? machine_.between : machine_.inside; }
  bool experts_span_nodes() const;

  // Where the same ranks of another replica would span nodes, so do these.
  Spread spread_of(const distributed::Group& group) const;
  // The same rank of `count` replicas, `step` apart.
  Spread spread_of(int64_t count, int64_t step) const;
  // A tensor group, in any replica.
  Spread spread_of_tensor(Range ranks) const;
  Link link_of(Spread spread) const;
  // By the algorithm that the collective takes. `bytes` are its tensor's, or an all-to-all's in the busier direction.
  double seconds(Kind kind, Spread spread, double bytes) const;
  double seconds(Kind kind, Spread spread, const Work& messages) const;
  // Of ops and collectives together.
  std::array<double, kParts> seconds(const Cost& cost, Range ranks) const;

  // The collectives that move buckets with so many parameters, each once.
  struct BucketSeconds {
    double gather = 0;
    double reduce = 0;
  };
  // Within shard groups, in every pass; or else within copy groups, once a step.
  BucketSeconds bucket_seconds(const Cost& cost, const Layout& layout, device::DType dtype, bool of_shards) const;
  // For which `compute` and `messages` in the background keep a rank.
  double overlapped(double compute, double messages) const;

 private:
  const Machine& machine_;
  int replicas_;
  int expert_;
  int context_;
  int ranks_;
  int per_node_;
};

// Of those bytes, what each member sends.
double sent_share(Network::Kind kind, int64_t members);

}  // namespace cinch::parallel
