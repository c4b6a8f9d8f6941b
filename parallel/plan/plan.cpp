#include "parallel/plan/plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/transformed.h"
#include "model/model.h"
#include "parallel/plan/muon.h"
#include "parallel/plan/ownership.h"

namespace cinch::parallel {
namespace {

using model::Unit;

std::vector<StageUnits> build_stages(const Plan& plan, int replica) {
  // By tensor rank, degree and recomputation: the whole model, from which each stage takes its own.
  std::map<std::tuple<int, int, model::Recompute>, std::vector<Unit>> built;
  std::vector<StageUnits> stages;
  for (const Stage& stage : plan.stages) {
    const auto degree = static_cast<int>(stage.ranks.size());
    StageUnits& per_rank = stages.emplace_back(degree);
    for (int index = 0; index < std::ssize(per_rank); ++index) {
      if (stage.kind != Stage::Kind::Layers) {
        per_rank[index].push_back(vocabulary_unit(stage, plan.layout, plan, index, replica));
        continue;
      }
      const model::Recompute recompute = plan.layout.recompute[stage.number];
      std::vector<Unit>& units = built[{index, degree, recompute}];
      if (units.empty())
        units =
            model::build_units(plan.model, plan.placement(plan.layout, stage.pipeline_rank, recompute, index, replica));
      for (Unit& unit : units) {
        if (stage.positions.contains(unit.position)) per_rank[index].push_back(std::move(unit));
      }
    }
  }
  return stages;
}

void add_groups(Plan& plan) {
  const Layout& layout = plan.layout;
  const int ranks = layout.ranks_per_replica();
  const auto add = [&](int64_t first, int64_t count, int step) {
    distributed::Group group(count);
    for (int64_t i = 0; i < count; ++i) group[i] = static_cast<int>(first + i * step);
    return plan.groups.add(group);
  };
  for (int replica = 0; replica < layout.replicas; ++replica) {
    std::vector<int>& of_replica = plan.tensor_groups.emplace_back();
    for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
      of_replica.push_back(
          add(layout.ranks_of(pipeline_rank).begin + replica * ranks, layout.tensor[pipeline_rank], 1));
    }
    for (int within = 0; within < ranks; ++within) {
      plan.expert_groups.push_back(add((replica - replica % layout.expert) * ranks + within, layout.expert, ranks));
      plan.context_groups.push_back(add((replica - replica % layout.context) * ranks + within, layout.context, ranks));
    }
  }
  for (int within = 0; within < ranks; ++within) {
    plan.replica_groups.push_back(add(within, plan.model.balance_over_replicas ? layout.replicas : 1, ranks));
  }
  plan.everyone = add(0, layout.ranks(), 1);
}

// Every expert-parallel rank has the same kinds of bucket.
void add_bucket_groups(Plan& plan) {
  const Layout& layout = plan.layout;
  std::set<Bucket::Kind> kinds;
  for (const Bucket& bucket : plan.replica_at(0).buckets) kinds.insert(bucket.kind);
  for (const Bucket::Kind& kind : kinds) {
    for (int expert_rank = 0; expert_rank < (kind.of_experts ? layout.expert : 1); ++expert_rank) {
      const Copies copies(layout, kind.of_experts, expert_rank);
      for (const int rank : copies.ranks(kind.holders, {0, copies.count()}, copies.shards()))
        plan.groups.add(copies.shard_group(rank));
      for (const int rank : copies.ranks({0}, {0, copies.shards()})) plan.groups.add(copies.copy_group(kind, rank));
      if (kind.for_muon)
        plan.groups.add(muon_team(layout, layout.pipeline_rank_at(kind.holders[0]), kind.of_experts, expert_rank));
    }
  }
}

}  // namespace

int Groups::add(const distributed::Group& group) {
  if (group.size() < 2) return -1;
  const auto [entry, is_new] = indices_.try_emplace(group, static_cast<int>(groups_.size()));
  if (is_new) groups_.push_back(group);
  return entry->second;
}

const Replica& Plan::replica_at(int rank) const {
  std::shared_ptr<const Replica>& known = built_replicas[replica_of(rank) % layout.lockstep()];
  if (known != nullptr) return *known;
  Replica replica{build_stages(*this, replica_of(rank))};
  fill_buckets(replica, *this, parameters, muon());
  known = std::make_shared<const Replica>(std::move(replica));
  return *known;
}

int Plan::first_like(int rank) const {
  const auto with_more = static_cast<int>(model.experts % layout.expert);
  return (expert_rank_of(rank) < with_more ? 0 : with_more) * layout.ranks_per_replica() + rank_in_replica(rank);
}

Range Plan::micro_batches_of(int rank, int64_t sequences) const {
  const int together = layout.lockstep() / layout.context;
  const int within = replica_of(rank) % layout.lockstep();
  const Range whole = layout.micro_batches_of(batch, replica_of(rank) - within);
  const auto scaled = [&](int64_t rounds) { return rounds * sequences / batch.sequences; };
  const Range rounds{scaled(whole.begin / together), scaled(whole.begin / together + whole.size())};
  return Range{0, rounds.size()}.shifted(rounds.begin * together + within / layout.context * rounds.size());
}

int64_t Plan::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) count += parameter.shape.whole().size();
  return count;
}

std::vector<TensorShape> Plan::tensor_shapes() const { return transformed(parameters, &Parameter::shape); }

double Plan::imbalance() const {
  std::vector<double> loads(layout.pipeline());
  int64_t total = 0;
  for (const Stage& stage : stages) {
    loads[stage.pipeline_rank] += static_cast<double>(stage.flops) / static_cast<double>(stage.ranks.size());
    total += stage.flops;
  }
  return std::ranges::max(loads) * layout.ranks_per_replica() / static_cast<double>(total);
}

int64_t training_flops(const std::vector<Unit>& units) {
  int64_t flops = 0;
  for (const Unit& unit : units) flops += 3 * (unit.flops - unit.skipped_flops) - unit.frozen_flops;
  return flops;
}

Plan make_plan(const Workload& work, const Layout& layout) {
  CostCache costs(work);
  Plan plan{work, arrange(layout, costs)};
  plan.timetable = make_timetable(plan, work);
  const std::vector<Unit> whole =
      model::build_units(work.model, {work.execution, plan.micro_tokens(), work.batch.sequence});
  plan.parameters = model::list_parameters(whole);
  plan.flops_per_token = training_flops(whole);
  add_groups(plan);
  add_bucket_groups(plan);
  return plan;
}

}  // namespace cinch::parallel
