#include <algorithm>
#include <array>
#include <map>

#include "core/transformed.h"
#include "parallel/plan/allowance.h"
#include "parallel/plan/mfu.h"
#include "parallel/plan/muon.h"
#include "parallel/plan/network.h"
#include "parallel/view/view.h"

namespace cinch::parallel {
const char* name_of(Traffic::Kind kind) {
  return std::array{"pipeline", "tensor", "context", "experts", "replicas", "muon"}.at(static_cast<size_t>(kind));
}

std::vector<Traffic> list_traffic(const Plan& plan) {
  const Layout& layout = plan.layout;
  const Network network(plan.machine, layout);
  std::map<std::pair<int, int>, double> pairs;
  for (size_t index = 0; index < plan.route_bytes.size(); ++index) {
    const Route& route = plan.routing.routes[index];
    pairs[std::minmax(plan.stages[route.from].pipeline_rank, plan.stages[route.to].pipeline_rank)] +=
        2 * plan.route_bytes[index] * plan.micro_batches();
  }
  std::vector<Traffic> links;
  for (const auto& [pipeline_ranks, bytes] : pairs) {
    const auto [low, high] = pipeline_ranks;
    const Range ranks{layout.ranks_of(low).begin, layout.ranks_of(high).end};
    if (low != high) links.push_back({Traffic::Kind::Pipeline, low, high, bytes, network.spans_nodes(ranks)});
  }
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
    const Simulation::PipelineRank& own = plan.simulation.pipeline_ranks[pipeline_rank];
    double sums = 0;
    double all_to_alls = 0;
    double exchanges = 0;
    for (const Stage& stage : plan.stages) {
      for (int part = 0; part < kParts && stage.pipeline_rank == pipeline_rank; ++part) {
        sums += stage.cost.sums.at(part).bytes * plan.micro_batches();
        exchanges += stage.cost.exchanges.at(part).bytes * plan.micro_batches();
        all_to_alls += stage.cost.all_to_alls.at(part).bytes * plan.micro_batches();
      }
    }
    if (layout.expert > 1)
      links.push_back(
          {Traffic::Kind::Experts, pipeline_rank, pipeline_rank, all_to_alls, network.experts_span_nodes()});
    if (layout.tensor[pipeline_rank] > 1) {
      links.push_back({Traffic::Kind::Tensor, pipeline_rank, pipeline_rank,
                       sent_share(Network::Kind::AllReduce, layout.tensor[pipeline_rank]) * sums,
                       network.spans_nodes(layout.ranks_of(pipeline_rank))});
    }
    if (layout.context > 1) {
      links.push_back({Traffic::Kind::Context, pipeline_rank, pipeline_rank,
                       sent_share(Network::Kind::AllGather, layout.context) * exchanges,
                       network.spread_of(layout.context, 1).nodes > 1});
    }
    if (layout.replicas > 1)
      links.push_back(
          {Traffic::Kind::Replicas, pipeline_rank, pipeline_rank, own.bucket_bytes, network.replicas_span_nodes()});
    if (own.muon_bytes > 0) {
      links.push_back({Traffic::Kind::Muon, pipeline_rank, pipeline_rank, own.muon_bytes,
                       network.spread_of(muon_team(layout, pipeline_rank, false, 0)).nodes > 1});
    }
  }
  return links;
}

int64_t stream_values(const Plan& plan) {
  int64_t values = 0;
  for (const Route& route : plan.routing.routes) {
    const bool crosses = plan.stages[route.from].pipeline_rank != plan.stages[route.to].pipeline_rank;
    values += crosses && !route.statistics ? route.values_per_token() : 0;
  }
  return values;
}

MemoryUse memory_use(const Plan& plan, const std::vector<int64_t>& rank_bytes) {
  const std::vector<int64_t> rooms = room_for_tensors(plan);
  int rank = 0;
  for (int other = 1; other < std::ssize(rooms); ++other) {
    if (rooms[other] - rank_bytes[other] < rooms[rank] - rank_bytes[rank]) rank = other;
  }
  const Shares shares = shares_of(plan, plan.first_like(rank));
  MemoryUse use{rank,
                shares.weight_bytes,
                plan.forward_only ? 0 : shares.gradient_bytes,
                plan.forward_only ? 0 : shares.state_bytes,
                0,
                allowance(plan),
                rooms[rank]};
  use.activations = rank_bytes[rank] - use.tensors();
  return use;
}

std::optional<double> simulated_mfu(const Plan& plan) {
  const std::vector<std::string> gpus =
      transformed(rank_kinds(plan.machine, plan.layout.ranks()), [&](int kind) { return plan.machine_of(kind).name; });
  const double flops = static_cast<double>(plan.flops_per_token) * static_cast<double>(plan.batch.tokens());
  return plan.machine.on_gpu ? mfu(flops / plan.simulation.seconds, gpus) : std::nullopt;
}

std::pair<double, double> layers_of(const Plan& plan, const Stage& stage) {
  const auto before = [&](int64_t position) {
    return static_cast<double>(std::clamp<int64_t>(position, 0, 2 * plan.model.layers())) / 2;
  };
  return {before(stage.positions.begin), before(stage.positions.end)};
}

std::string name_of(const Plan& plan, const Event& pass) {
  constexpr std::array kKinds{"embedding", "", "head", "loss"};
  const Stage& stage = plan.stages[pass.index];
  return fmt::format("{}{} {}", "FBW"[pass.part], pass.micro,
                     stage.kind == Stage::Kind::Layers ? fmt::format("stage {}", stage.number)
                                                       : kKinds.at(static_cast<size_t>(stage.kind)));
}

}  // namespace cinch::parallel
