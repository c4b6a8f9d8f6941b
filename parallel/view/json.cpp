#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "core/transformed.h"
#include "parallel/plan/allowance.h"
#include "parallel/plan/muon.h"
#include "parallel/view/view.h"

namespace cinch::parallel {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kPlanFormat = 1;

Json whole_or_half(double layers) {
  return layers == std::floor(layers) ? Json(static_cast<int64_t>(layers)) : Json(layers);
}

// As the setting is written.
Json vocab_json(const Layout& layout) {
  return layout.vocab == model::Spread::Head ? Json("head") : Json(layout.vocab == model::Spread::Both);
}

Json stages_json(const Plan& plan) {
  Json stages = Json::array();
  for (const Stage& stage : plan.stages) {
    if (stage.kind != Stage::Kind::Layers) continue;
    const auto [from, to] = layers_of(plan, stage);
    stages.push_back({{"from", whole_or_half(from)},
                      {"to", whole_or_half(to)},
                      {"group", stage.pipeline_rank},
                      {"tensor", stage.ranks.size()},
                      {"recompute", name_of(plan.layout.recompute[stage.number])},
                      {"forward_flops_per_token", stage.flops},
                      {"forward_seconds", stage.seconds[kForward]},
                      {"backward_seconds", stage.seconds[kBackward]},
                      {"weight_gradient_seconds", stage.seconds[kWeightGradient]}});
  }
  return stages;
}

Json link_json(const Traffic& link) {
  const std::set ends{link.pipeline_rank, link.other};
  return {{"kind", name_of(link.kind)},
          {"groups", ends},
          {"bytes_per_step", std::llround(link.bytes)},
          {"between_nodes", link.between_nodes}};
}

Json muon_json(const Plan& plan) {
  Json json = {{"matrices", count_hidden_matrices(plan)}};
  json["group_seconds"] = transformed(plan.simulation.pipeline_ranks, &Simulation::PipelineRank::muon);
  for (const double flops : muon_flops(plan)) json["rank_flops"].push_back(std::llround(flops));
  return json;
}

Json memory_json(const MemoryUse& use) {
  return {{"rank", use.rank},           {"weights", use.weights},         {"gradients", use.gradients},
          {"optimizer", use.optimizer}, {"activations", use.activations}, {"libraries", use.libraries}};
}

Json candidate_json(const Candidate& candidate) {
  const Layout& layout = candidate.layout;
  return {{"replicas", layout.data_replicas()},
          {"context", layout.context},
          {"sequence", layout.sequence},
          {"expert", layout.expert},
          {"shard_weights", layout.shard_weights},
          {"pipeline", layout.pipeline()},
          {"tensor", layout.tensor},
          {"schedule", name_of(layout.schedule)},
          {"chunks", layout.chunks},
          {"in_flight", layout.in_flight},
          {"vocab", vocab_json(layout)},
          {"micro_batch", layout.micro_batch},
          {"recompute", transformed(layout.recompute, [](model::Recompute level) { return name_of(level); })},
          {"step_seconds", candidate.seconds},
          {"bubble", candidate.bubble},
          {"memory_bytes", std::llround(candidate.bytes)},
          {"fits", candidate.fits}};
}

}  // namespace

std::string plan_json(const Plan& plan, const std::vector<int64_t>& rank_bytes, const std::string& device,
                      const std::vector<Candidate>& candidates) {
  const Layout& layout = plan.layout;
  std::vector<int64_t> held(layout.ranks());
  for (int rank = 0; rank < std::ssize(held); ++rank)
    held[rank] = plan.first_like(rank) == rank ? kept_values(plan, rank) : held[plan.first_like(rank)];
  std::vector<int64_t> shares(layout.data_replicas());
  for (int replica = 0; replica < std::ssize(shares); ++replica)
    shares[replica] = layout.micro_batches_of(plan.batch, replica * layout.context).size();
  const MemoryUse memory = memory_use(plan, rank_bytes);
  const std::optional<double> mfu = simulated_mfu(plan);
  Json json = {
      {"format", kPlanFormat},
      {"widths", plan.model.widths},
      {"parameters", plan.parameter_count()},
      {"flops_per_token", plan.flops_per_token},
      {"device", device},
      {"precision", device::precision_name(plan.execution.dtype)},
      {"machine", plan.machine.name},
      {"ranks", layout.ranks()},
      {"pipeline", layout.pipeline()},
      {"tensor", layout.tensor},
      {"replicas", layout.data_replicas()},
      {"context", layout.context},
      {"sequence", layout.sequence},
      {"expert", layout.expert},
      {"shard_weights", layout.shard_weights},
      {"schedule", name_of(layout.schedule)},
      {"chunks", layout.chunks},
      {"in_flight", layout.in_flight},
      {"micro_batch", layout.micro_batch},
      {"micro_batches", plan.micro_batches()},
      {"replica_micro_batches", shares},
      {"stages", stages_json(plan)},
      {"vocab", vocab_json(layout)},
      {"vocab_rows", layout.vocab_rows},
      {"imbalance", plan.imbalance()},
      {"stream_values_per_token", stream_values(plan)},
      {"step_seconds", plan.simulation.seconds},
      {"mfu", mfu ? Json(*mfu) : Json()},
      {"fits", memory.tensors() <= memory.room},
      {"memory", memory_json(memory)},
      {"bubble", plan.simulation.bubble},
      {"group_seconds", transformed(plan.simulation.pipeline_ranks, &Simulation::PipelineRank::passes)},
      {"group_collectives", transformed(plan.simulation.pipeline_ranks, &Simulation::PipelineRank::collectives)},
      {"links", transformed(list_traffic(plan), link_json)},
      {"rank_parameters", held},
      {"rank_memory_bytes", rank_bytes},
      {"allowance_bytes", allowance(plan)}};
  if (plan.muon()) json["muon"] = muon_json(plan);
  for (const Candidate& candidate : candidates) json["candidates"].push_back(candidate_json(candidate));
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace cinch::parallel
