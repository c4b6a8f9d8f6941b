#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "parallel/plan/program.h"

// When a rank gathers each bucket's weights and reduces its gradients, among the passes of its units.
namespace cinch::parallel {

// That a unit's pass reads the weights of a span of buckets, or adds to its gradients.
struct SpanUse {
  int span = 0;
  Region region = kWeights;
  int buffer = -1;  // Where a sharded span lies whole, for this pass of its stage.

  bool operator==(const SpanUse&) const = default;
};

struct UnitPass {
  int micro = 0;
  std::span<const SpanUse> uses;
};

struct PlacedAction {
  // Before all else is 0, and after all else is just before the pass that would come next.
  static int64_t before(int64_t unit_pass) { return 2 * unit_pass + 1; }
  static int64_t after(int64_t unit_pass) { return 2 * unit_pass + 2; }

  int64_t position = 0;
  Action action;
};

// In order. Their ops are appended to the program. Training also clears the gradients, and gathers what the last update
// left with the owners.
std::vector<PlacedAction> bucket_actions(const Plan& plan, int rank, const Shares& shares,
                                         const std::vector<UnitPass>& passes, bool training, Program& program);

// From the owners' weights to all who keep them, with nothing to overlap.
Program weight_all_gather_program(const Plan& plan, int rank, const Shares& shares);

// A collective of the ranks that keep the same slice, on that of the weights or gradients. Its group may be none.
Op copy_group_op(const Plan& plan, int rank, const Share& share, distributed::Collective::Kind kind, Region region);

}  // namespace cinch::parallel
