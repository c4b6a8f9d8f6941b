#include "parallel/plan/exchanges.h"

#include <set>
#include <tuple>

#include "parallel/plan/program.h"

namespace cinch::parallel {

std::vector<Exchange> list_exchanges(const Plan& plan, int rank) {
  const RankPlan own = make_rank_plan(plan, rank);
  std::set<std::tuple<distributed::Collective::Kind, int, int, bool, int64_t, int64_t, device::DType>> seen;
  std::vector<Exchange> exchanges;
  for (const Program* program : {&own.weight_all_gather, &own.train, &own.evaluate, &own.update}) {
    for (const Action& action : program->actions) {
      if (action.kind != Action::Kind::Post) continue;
      const Op& op = program->ops[action.op];
      const distributed::Collective& one = op.communication()->collective;
      const device::Tensor shape = op.communication()->parts ? device::Tensor{} : op.operands[0].shape();
      if (seen.emplace(one.kind, one.peer, one.group, one.in_background, shape.rows, shape.cols, shape.dtype).second)
        exchanges.push_back({one, shape});
    }
  }
  return exchanges;
}

}  // namespace cinch::parallel
