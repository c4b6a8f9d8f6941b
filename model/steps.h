#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "model/probe.h"

namespace cinch::model {

struct ProbedUnit {
  Unit unit;
  Probes probes;
};

// The model's units, a stretch at a time. The model must outlive it.
class UnitBuilder {
 public:
  UnitBuilder(const ModelSettings& model, const Placement& placement, const Intervention& intervention = {})
      : model_(model), placement_(placement), intervention_(intervention) {}

  // In this order, these are the model. A skipped layer keeps its expansion, which belongs to the widths. In a swap the
  // units keep their tensors' names, and whoever runs them looks those up in swapped_names().
  std::vector<ProbedUnit> embedding() const;
  std::vector<ProbedUnit> layer(int64_t index) const;
  std::vector<ProbedUnit> ending() const;
  std::vector<ProbedUnit> head() const;

  // The rest are for analyses: forward only, on one rank, and on slices that start as zeros. `cut` counts the layers
  // that have run.
  std::vector<ProbedUnit> start() const;                // In place of embedding().
  std::vector<ProbedUnit> state(int64_t cut) const;     // Changes no slice.
  std::vector<ProbedUnit> read_out(int64_t cut) const;  // In place of the later layers and ending().
  std::vector<ProbedUnit> logits() const;               // In place of head().

 private:
  ProbedUnit& add(std::vector<ProbedUnit>& units, std::string name, int64_t position) const;
  void add_sublayer(std::vector<ProbedUnit>& units, int64_t index) const;
  void add_last_expansion(std::vector<ProbedUnit>& units) const;

  const ModelSettings& model_;
  Placement placement_;
  Intervention intervention_;
};

// Only layers of one shape can swap.
inline bool can_swap(const ModelSettings& model, int64_t first, int64_t second) {
  const auto same = [&](const std::vector<int64_t>& sizes) { return sizes[first] == sizes[second]; };
  return same(model.widths) && same(model.inners) && same(model.heads) && same(model.kv_heads) &&
         same(model.head_sizes);
}

// The tensor that takes the place of each that moves in the intervention's swap. Those move that both layers have, in
// one shape, but for expansions.
std::map<std::string, std::string> swapped_names(const ModelSettings& model, std::span<const TensorShape> tensors,
                                                 const Intervention& intervention);

}  // namespace cinch::model
