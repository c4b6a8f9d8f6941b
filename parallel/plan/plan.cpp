#include "parallel/plan/plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "model/model.h"
#include "parallel/plan/partition.h"

namespace cinch::parallel {
namespace {

using model::Unit;

// The position at which each stage begins, and last where the model ends.
std::vector<int> stage_edges(const std::vector<Unit>& whole, int64_t layers, const Layout& layout) {
  const int first = whole.front().position;
  const int end = whole.back().position + 1;
  std::vector<int> edges = layout.cuts;
  if (layout.partition == Layout::Partition::Even) {
    for (int stage = 1; stage < layout.stages(); ++stage) {
      edges.push_back(2 * static_cast<int>(share(layers, layout.stages(), stage).begin));
    }
  } else if (layout.partition == Layout::Partition::Balanced) {
    std::vector<int64_t> costs(end - first);
    for (const Unit& unit : whole) costs[unit.position - first] += unit.flops;
    for (const int cut : balanced_cuts(costs, layout.tensor)) edges.push_back(cut + first);
  }
  edges.insert(edges.begin(), first);
  edges.push_back(end);
  return edges;
}

std::vector<Stage> make_stages(const Plan& plan, const std::vector<Unit>& whole) {
  const std::vector<int> edges = stage_edges(whole, plan.model.layers(), plan.layout);
  std::map<std::pair<int, int>, std::vector<Unit>> built;  // By share and degree; each stage takes its own from them.
  std::vector<Stage> stages;
  int64_t place = 0;
  for (int index = 0; index < plan.layout.stages(); ++index) {
    const int degree = static_cast<int>(plan.layout.tensor[index]);
    Stage& stage =
        stages.emplace_back(Stage{.positions = {edges[index], edges[index + 1]}, .places = {place, place + degree}});
    place += degree;
    for (const Unit& unit : whole) stage.flops += stage.positions.contains(unit.position) ? unit.flops : 0;
    for (int share = 0; share < degree; ++share) {
      std::vector<Unit>& units = built[{share, degree}];
      if (units.empty()) {
        units =
            model::build_units(plan.model, {plan.execution, plan.micro_tokens(), plan.batch.sequence, share, degree});
      }
      std::vector<Unit>& own = stage.shares.emplace_back();
      for (size_t unit = 0; unit < whole.size(); ++unit) {
        if (stage.positions.contains(whole[unit].position)) own.push_back(std::move(units[unit]));
      }
    }
  }
  return stages;
}

void add_tensor_groups(Plan& plan) {
  for (int replica = 0; replica < plan.layout.replicas; ++replica) {
    std::vector<int>& of_replica = plan.tensor_groups.emplace_back();
    for (const Stage& stage : plan.stages) {
      distributed::Group ranks(stage.places.size());
      std::iota(ranks.begin(), ranks.end(), replica * std::ssize(plan.holdings) + stage.places.begin);
      of_replica.push_back(plan.groups.add(ranks));
    }
  }
}

}  // namespace

int64_t Plan::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) count += parameter.shape.whole().size();
  return count;
}

std::vector<TensorShape> Plan::tensor_shapes() const {
  std::vector<TensorShape> shapes;
  shapes.reserve(parameters.size());
  for (const Parameter& parameter : parameters) shapes.push_back(parameter.shape);
  return shapes;
}

double Plan::imbalance() const {
  double heaviest = 0;
  int64_t total = 0;
  for (const Stage& stage : stages) {
    heaviest = std::max(heaviest, stage.load());
    total += stage.flops;
  }
  return heaviest * layout.ranks_per_replica() / static_cast<double>(total);
}

Plan make_plan(const model::ModelSettings& model, const Batch& batch, const Layout& layout,
               const model::Execution& execution) {
  Plan plan{.model = model, .batch = batch, .layout = layout, .execution = execution};
  const std::vector<Unit> whole = model::build_units(model, {execution, plan.micro_tokens(), batch.sequence});
  plan.parameters = model::list_parameters(whole);
  for (const Unit& unit : whole) plan.flops_per_token += 3 * (unit.flops - unit.skipped_flops);
  plan.stages = make_stages(plan, whole);
  plan.routing = derive_routes(plan.stages, layout.bypass);
  plan.events = one_f_one_b(plan.stages, plan.routing.routes, plan.micro_batches());
  plan.holdings = lay_out_weights(plan.stages);
  add_tensor_groups(plan);
  distributed::Group everyone(layout.ranks());
  std::iota(everyone.begin(), everyone.end(), 0);
  plan.everyone = plan.groups.add(everyone);
  plan.blocks = assign_owners(plan.parameters, plan.stages, plan.holdings, layout.replicas, plan.groups);
  return plan;
}

}  // namespace cinch::parallel
