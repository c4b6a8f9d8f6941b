#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "model/settings.h"
#include "optim/optimizer.h"
#include "parallel/plan/layout.h"
#include "parallel/plan/machine.h"
#include "parallel/plan/schedule.h"

namespace cinch::parallel {

// All that a plan depends on but the layout.
struct Workload {
  model::ModelSettings model;
  Batch batch;
  model::Execution execution;
  optim::OptimizerSettings optimizer;
  Machine machine;  // With the job's ranks per node and limit on memory.
  Speed speed;
  bool deterministic = false;
  std::vector<Speed> kind_speeds;  // For each of the machine's kinds.

  const Machine& machine_of(int kind) const { return machine.kinds.empty() ? machine : machine.kinds[kind]; }
  const Speed& speed_of(int kind) const { return machine.kinds.empty() ? speed : kind_speeds[kind]; }
  bool muon() const { return optimizer.kind == optim::OptimizerSettings::Kind::Muon; }
  model::Placement placement(const Layout& layout, int pipeline_rank, model::Recompute recompute, int tensor_rank = 0,
                             int replica = 0) const;
};

// What Muon's iteration costs in a step, in some units.
struct MuonCost {
  // Of a rank of the tensor group, before the replicas share them. The second of each pair is the experts' part.
  std::array<double, 2> values{};
  std::array<double, 2> seconds{};
  double longest_seconds = 0;  // Of one whole matrix.

  MuonCost& operator+=(const MuonCost& other);
};

// Collectives that are posted ahead of matmuls or attention that do not need them.
struct Overlap {
  Work messages;
  double seconds = 0;  // Of those ops.
};

// What one micro-batch costs the busiest rank of a tensor group, in some units. Sizes are in bytes.
struct Cost {
  std::array<double, kParts> seconds{};                         // Of ops alone.
  std::array<Work, kParts> sums{};                              // Over the tensor group: calls and bytes.
  std::array<Work, kParts> all_to_alls{};                       // With the expert group, likewise.
  std::array<Work, kParts> exchanges{};                         // With the context group, as all-gathers.
  std::array<Overlap, kParts> early_sums{}, early_exchanges{};  // Among those.
  double flops = 0;                                             // Forward, per token.
  double parameters = 0;
  double expert_parameters = 0;    // Among those.
  double largest_parameters = 0;   // Of one unit.
  std::array<double, 2> frozen{};  // Of the parameters that are not the experts', and of those that are.
  double kept = 0;                 // From forward to backward.
  double referenced = 0;           // Among those, in slices that later units keep too.
  double deferred = 0;             // From backward to weight gradients.
  double scratch = 0;              // The most that one unit takes for a moment.
  MuonCost muon;

  double values(bool of_experts) const { return of_experts ? expert_parameters : parameters - expert_parameters; }
  // A tied weight is taken off `parameters` alone.
  double trained(bool of_experts) const { return std::max(0.0, values(of_experts) - frozen.at(of_experts ? 1 : 0)); }
  Cost& operator+=(const Cost& other);
};

// What a rank does with the parameters of some units, in values.
struct ParameterBytes {
  double kept = 0;
  double updated = 0;
  double bytes = 0;  // Of weights, gradients and the optimizer's state.
};

ParameterBytes parameter_bytes_of(const Cost& cost, const Layout& layout, const Workload& work);

// What crosses the link of a group's member in an all-to-all, in the busier direction.
double all_to_all_bytes(const model::ListParts& list_parts, const model::Pass& pass,
                        std::span<const device::Tensor> tensors, int member);

Cost cost_of(const model::Unit& unit, const Workload& work);

// The model's units by position, from the embedding on. The search asks for the same ones again and again.
class CostCache {
 public:
  struct Entry {
    Cost cost;
    std::vector<model::SliceAccess> slices;
  };

  explicit CostCache(const Workload& work) : work_(work) {}

  const Workload& work() const { return work_; }
  const std::vector<Entry>& entries(const model::Placement& placement);
  // The same on one kind of rank of a mixed cluster.
  CostCache& on(int kind);
  // The ops and the parts of weights that it has gone through, as a measure of its effort.
  int64_t priced() const;

 private:
  struct OfKind;

  const Workload& work_;
  int64_t priced_ = 0;
  std::map<int, std::shared_ptr<OfKind>> kinds_;
  std::map<std::tuple<int64_t, int, bool, int, int, model::Recompute, model::Spread>, std::vector<Entry>> entries_;
};

}  // namespace cinch::parallel
