#include "core/text.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/transformed.h"
#include "parallel/plan/muon.h"
#include "parallel/view/view.h"

namespace cinch::parallel {
namespace {

std::string width_list(const std::vector<int64_t>& widths) {
  if (std::ranges::count(widths, widths[0]) == std::ssize(widths)) return fmt::format("{} in every layer", widths[0]);
  std::string text;
  for (size_t layer = 0; layer < widths.size(); ++layer) {
    text += fmt::format("{}{}", layer == 0 ? "" : layer % 16 == 0 ? "\n         " : " ", widths[layer]);
  }
  return text;
}

std::string bytes_text(double bytes) { return as_bytes(static_cast<int64_t>(bytes)); }

std::string recompute_text(const Layout& layout) {
  const std::set levels(layout.recompute.begin(), layout.recompute.end());
  return join(transformed(levels, [](model::Recompute level) { return std::string(name_of(level)); }), "/");
}

std::string tensor_text(const Layout& layout) {
  const std::vector<int64_t>& degrees = layout.tensor;
  if (std::set(degrees.begin(), degrees.end()).size() == 1) return std::to_string(degrees[0]);
  if (degrees.size() <= 8) return as_list(degrees);
  std::vector<std::string> runs;
  for (auto run = degrees.begin(); run != degrees.end();) {
    const auto end = std::find_if(run, degrees.end(), [&](int64_t degree) { return degree != *run; });
    runs.push_back(end - run == 1 ? std::to_string(*run) : fmt::format("{} in {} pipeline ranks", *run, end - run));
    run = end;
  }
  return "[" + join(runs, ", ") + "]";
}

std::string contents_text(const Plan& plan, int pipeline_rank) {
  const Layout& layout = plan.layout;
  const bool whole = !layout.spreads_head();
  std::vector<std::string> holds;
  if (!layout.spreads_embedding() && pipeline_rank == layout.pipeline_rank_of(0)) holds.emplace_back("embedding");
  const char* word = "layers ";
  for (const Stage& stage : plan.stages) {
    const auto [from, to] = layers_of(plan, stage);
    if (stage.pipeline_rank != pipeline_rank || from == to) continue;
    const model::Recompute recompute = layout.recompute[stage.number];
    holds.push_back(fmt::format("{}{} to {}{}", std::exchange(word, ""), from, to,
                                recompute == model::Recompute::None ? "" : fmt::format(" ({})", name_of(recompute))));
  }
  if (whole && pipeline_rank == layout.pipeline_rank_of(layout.stages() - 1)) holds.emplace_back("head");
  if (!whole && layout.vocab_rows[pipeline_rank] > 0)
    holds.push_back(
        counted(layout.vocab_rows[pipeline_rank], layout.spreads_embedding() ? "vocabulary row" : "head row"));
  return holds.empty() ? "the stream alone" : join(holds, ", ");
}

std::string pipeline_table(const Plan& plan, const std::vector<int64_t>& rank_bytes) {
  constexpr auto kRow = "{:>13} {:>6} {:>15} {:>11} {:>16} {:>5}  {}\n";
  std::string text = fmt::format(kRow, "pipeline rank", "tensor", "parameters/rank", "memory/rank", "time/micro-batch",
                                 "busy", "holds");
  for (int pipeline_rank = 0; pipeline_rank < plan.layout.pipeline(); ++pipeline_rank) {
    const Range ranks = plan.layout.ranks_of(pipeline_rank);
    int64_t parameters = 0;
    int64_t bytes = 0;
    // The first replica has the most experts.
    for (auto rank = static_cast<int>(ranks.begin); rank < ranks.end; ++rank) {
      parameters = std::max(parameters, kept_values(plan, rank));
      bytes = std::max(bytes, rank_bytes[rank]);
    }
    const Simulation::PipelineRank& own = plan.simulation.pipeline_ranks[pipeline_rank];
    text += fmt::format(kRow, pipeline_rank, ranks.size(), with_commas(parameters), as_bytes(bytes),
                        with_seconds(own.passes / plan.cluster.classes.front().micro_batches),
                        fmt::format("{:.0f}%", 100 * (own.passes + own.update) / plan.simulation.seconds),
                        contents_text(plan, pipeline_rank));
  }
  return text;
}

std::string machine_text(const Machine& machine) {
  if (machine.measured) return fmt::format("simulated for {}, as measured or described in its file", machine.name);
  return machine.on_gpu
             ? fmt::format("simulated for the built-in {}, {} to a node", machine.name, machine.ranks_per_node)
             : "simulated for a nominal core per rank; cinch plan --measure describes this machine";
}

// Which replicas take how much, in a mixed cluster.
std::string classes_text(const Plan& plan) {
  constexpr size_t kMostShown = 8;
  std::string text;
  const std::vector<ReplicaClass>& classes = plan.cluster.classes;
  for (size_t index = 0; index < std::min(kMostShown, classes.size()) && !plan.machine.kinds.empty(); ++index) {
    const ReplicaClass& one = classes[index];
    std::vector<std::string> kinds;
    for (auto run = one.kinds.begin(); run != one.kinds.end();) {
      const auto end = std::find_if(run, one.kinds.end(), [&](int kind) { return kind != *run; });
      const Machine& kind = plan.machine_of(*run);
      kinds.push_back(kind.name + (kind.relative_speed == 1 ? "" : fmt::format(" at {:.2f}", kind.relative_speed)) +
                      (one.kinds.size() == 1 ? "" : " for " + counted(end - run, "pipeline rank")));
      run = end;
    }
    text += fmt::format("{:<9}{} with up to {}: {}\n", index == 0 ? "kinds" : "",
                        counted(one.replicas / plan.layout.context, "replica"),
                        counted(one.micro_batches, "micro-batch"), join(kinds, ", then "));
  }
  return text;
}

std::string memory_text(const Plan& plan, const std::vector<int64_t>& rank_bytes) {
  const MemoryUse use = memory_use(plan, rank_bytes);
  return fmt::format("memory   {} on {}: weights {}, gradients {}, optimizer {}, activations {}{}\n",
                     as_bytes(use.tensors() + use.libraries), plan.layout.ranks() > 1 ? "the fullest rank" : "the rank",
                     as_bytes(use.weights), as_bytes(use.gradients), as_bytes(use.optimizer), as_bytes(use.activations),
                     use.libraries > 0 ? ", libraries " + as_bytes(use.libraries) : "");
}

std::string frozen_text(const Plan& plan) {
  int64_t frozen = 0;
  int64_t fused = 0;
  for (const Parameter& parameter : plan.parameters) {
    if (!plan.optimizer.freezes(parameter)) continue;
    frozen += parameter.shape.whole().size();
    fused += plan.model.frozen->contains(parameter.shape.name) ? 0 : parameter.shape.whole().size();
  }
  if (frozen == 0) return "";
  return fmt::format(
      "frozen   {}{}\n", counted(frozen, "parameter"),
      fused > 0 ? fmt::format("; {} of them share a matmul with trained ones, and save no memory", with_commas(fused))
                : "");
}

std::string muon_text(const Plan& plan) {
  double total = 0;
  double most = 0;
  for (const double flops : muon_flops(plan)) {
    total += flops;
    most = std::max(most, flops);
  }
  const int64_t matrices = count_hidden_matrices(plan);
  const double seconds = std::ranges::max(transformed(plan.simulation.pipeline_ranks, &Simulation::PipelineRank::muon));
  return fmt::format("muon     {} in {} per step: {}, at most {} on a rank\n",
                     matrices == 1 ? "1 matrix" : with_commas(matrices) + " matrices", with_seconds(seconds),
                     with_prefix(total, "FLOP"), with_prefix(most, "FLOP"));
}

// The busiest links first.
std::string links_text(const Plan& plan) {
  constexpr size_t kMostShown = 12;
  std::vector<Traffic> links = list_traffic(plan);
  if (links.empty()) return "";
  std::ranges::stable_sort(links, [](const Traffic& a, const Traffic& b) { return a.bytes > b.bytes; });
  std::string text = fmt::format("\n{:<38} {:>12}\n", "link", "bytes/step");
  for (size_t index = 0; index < std::min(kMostShown, links.size()); ++index) {
    const Traffic& link = links[index];
    const std::string name =
        link.kind == Traffic::Kind::Pipeline
            ? fmt::format("pipeline ranks {} and {}", link.pipeline_rank, link.other)
            : fmt::format("pipeline rank {}, {} (per rank)", link.pipeline_rank, name_of(link.kind));
    text += fmt::format("{:<38} {:>12}{}\n", name, bytes_text(link.bytes), link.between_nodes ? "  between nodes" : "");
  }
  return links.size() > kMostShown ? text + fmt::format("and {} smaller; --json lists all\n", links.size() - kMostShown)
                                   : text;
}

std::string verdict(const Choice& choice) {
  const Candidate& best = choice.candidates.front();
  const auto plain = std::ranges::find_if(choice.candidates, &Candidate::is_data_parallel);
  const std::string subject = "Plain data parallelism with a sharded optimizer";
  if (plain == choice.candidates.end()) {
    return fmt::format("{} is no candidate: {} cannot share {} in whole micro-batches{}.", subject,
                       counted(best.layout.ranks(), "rank"), counted(choice.plan.batch.sequences, "sequence"),
                       choice.plan.batch.sequences >= best.layout.ranks()
                           ? fmt::format(" of train.micro_batch = {}", best.layout.micro_batch)
                           : "");
  }
  if (plain == choice.candidates.begin() && plain->fits) return subject + " wins here.";
  if (!plain->fits) return fmt::format("{} does not fit: it needs {} per rank.", subject, bytes_text(plain->bytes));
  const double ratio = plain->seconds / best.seconds;
  return fmt::format("{} {}: it takes {:.3f} times as long.", subject,
                     ratio < 1 || !best.fits ? "would win, if the settings allowed it" : "loses", ratio);
}

std::string candidate_table(const Choice& choice) {
  constexpr auto kRow = "{:<2}{:>10} {:>6} {:>12}  {}\n";
  std::string text = fmt::format(kRow, "", "step", "idle", "memory/rank", "candidate");
  for (const Candidate& candidate : choice.candidates) {
    text += fmt::format(kRow, &candidate == choice.candidates.data() ? "*" : "", with_seconds(candidate.seconds),
                        fmt::format("{:.1f}%", 100 * candidate.bubble), bytes_text(candidate.bytes),
                        summary(candidate.layout) + (candidate.fits ? "" : "; does not fit"));
  }
  return text + verdict(choice) + "\n";
}

}  // namespace

std::string summary(const Layout& layout) {
  std::string text = counted(layout.data_replicas(), "replica");
  if (layout.context > 1) text += fmt::format(", context {}", layout.context);
  if (layout.expert > 1) text += fmt::format(", expert {}", layout.expert);
  if (layout.shard_weights > 1) text += fmt::format(", weights in {} shards", layout.shard_weights);
  if (layout.pipeline() > 1) text += fmt::format(", pipeline {}", layout.pipeline());
  if (layout.ranks_per_replica() > layout.pipeline())
    text += ", tensor " + tensor_text(layout) + (layout.sequence ? " with sequence parallelism" : "");
  if (layout.pipeline() > 1) text += fmt::format(", {}", name_of(layout.schedule));
  if (layout.pipeline() > 1 && layout.schedule == Schedule::Interleaved)
    text += fmt::format(" in {}", counted(layout.chunks, "chunk"));
  if (layout.pipeline() > 1) text += fmt::format(", {} in flight", layout.in_flight);
  if (layout.spreads_head()) text += layout.spreads_embedding() ? ", vocabulary spread" : ", head spread";
  text += fmt::format(", micro-batch {}", layout.micro_batch);
  if (recompute_text(layout) != "none") text += ", recompute " + recompute_text(layout);
  return layout.shard_optimizer ? text : text + ", optimizer not sharded";
}

std::string plan_text(const Plan& plan, const std::vector<int64_t>& rank_bytes) {
  const model::ModelSettings& model = plan.model;
  const Simulation& simulation = plan.simulation;
  std::string text = width_chart(plan);
  text += fmt::format("widths   {}\n", width_list(model.widths));
  text += fmt::format("model    {}; {}, reference width {}, vocabulary {}; {} per token\n",
                      counted(plan.parameter_count(), "parameter"), counted(model.layers(), "layer"), model.width,
                      with_commas(model.vocab), with_prefix(static_cast<double>(plan.flops_per_token), "FLOP"));
  if (model.experts > 0) {
    const auto [least, most] = std::minmax_element(model.inners.begin(), model.inners.end());
    text += fmt::format("experts  {} in each layer, {} active, of inner size {}\n", model.experts, model.top_k,
                        *least == *most ? std::to_string(*least) : fmt::format("{} to {}", *least, *most));
  }
  const std::vector<int>& shares = plan.layout.shares;
  const int64_t fewest =
      shares.empty() ? plan.micro_batches_of(plan.layout.ranks() - 1).size() : std::ranges::min(shares);
  text += fmt::format("step     {} of {}; each replica runs {}{} of {}\n", counted(plan.batch.sequences, "sequence"),
                      counted(plan.batch.sequence, "token"),
                      fewest < plan.micro_batches()
                          ? fmt::format("{} {} ", fewest, fewest + 1 < plan.micro_batches() ? "to" : "or")
                          : "",
                      counted(plan.micro_batches(), "micro-batch"), plan.layout.micro_batch);
  text += fmt::format("layout   {} on {} in {}: {}\n", counted(plan.layout.ranks(), "rank"),
                      plan.execution.on_gpu ? "GPUs" : "CPUs", device::precision_name(plan.execution.dtype),
                      summary(plan.layout));
  text += classes_text(plan);
  text += frozen_text(plan);
  if (plan.muon()) text += muon_text(plan);
  text += memory_text(plan, rank_bytes);
  const std::optional<double> mfu = simulated_mfu(plan);
  text += fmt::format("speed    {} per step, {} tokens/s, {}{:.1f}% idle ({})\n\n", with_seconds(simulation.seconds),
                      with_commas(std::llround(static_cast<double>(plan.batch.tokens()) / simulation.seconds)),
                      mfu ? fmt::format("{:.1f}% MFU, ", 100 * *mfu) : "", 100 * simulation.bubble,
                      machine_text(plan.machine));
  text += pipeline_table(plan, rank_bytes);
  const auto is_slow = [](const Traffic& link) { return link.kind == Traffic::Kind::Tensor && link.between_nodes; };
  if (std::ranges::any_of(list_traffic(plan), is_slow)) {
    text +=
        "\nwarning: a tensor-parallel group spans nodes, which is slow; a larger batch, or a rank count that divides "
        "it, may avoid that\n";
  }
  if (plan.layout.pipeline() == 1) return text;
  double heaviest = 0;
  double mean = 0;
  for (int pipeline_rank = 0; pipeline_rank < plan.layout.pipeline(); ++pipeline_rank) {
    heaviest = std::max(heaviest, simulation.pipeline_ranks[pipeline_rank].passes);
    mean += simulation.pipeline_ranks[pipeline_rank].passes * static_cast<double>(plan.layout.tensor[pipeline_rank]) /
            plan.layout.ranks_per_replica();
  }
  return text +
         fmt::format(
             "\nbalance  the heaviest pipeline rank has {:.3f} times the mean time, and {:.3f} times the mean FLOPs\n"
             "         {} per token cross between pipeline ranks\n",
             heaviest / mean, plan.imbalance(), counted(stream_values(plan), "stream value"));
}

std::string duration_text(const Plan& plan, int64_t steps) {
  const double hours = static_cast<double>(steps) * plan.simulation.seconds / 3600;
  const auto rounded = [](double value) {
    return value < 100 ? fmt::format("{:.3g}", value) : with_commas(std::llround(value));
  };
  return fmt::format("{} in {} hours, {} {}-hours", counted(steps, "step"), rounded(hours),
                     rounded(hours * plan.layout.ranks()), plan.machine.on_gpu ? "GPU" : "rank");
}

std::string choice_text(const Choice& choice, const std::vector<int64_t>& rank_bytes, int64_t steps) {
  const Plan& plan = choice.plan;
  std::string text = plan_text(plan, rank_bytes);
  if (steps > 1) text += fmt::format("\ntotal    {}, without validation and checkpoints\n", duration_text(plan, steps));
  if (!choice.candidates.front().fits) {
    text += fmt::format("\nmemory   this does not fit in {} per rank, and the search found nothing that does\n",
                        as_bytes(memory_use(plan, rank_bytes).room));
  }
  if (plan.layout.stages() > 1) text += "\n" + schedule_chart(plan);
  text += links_text(plan);
  return plan.layout.ranks() > 1 ? text + "\n" + candidate_table(choice) : text;
}

}  // namespace cinch::parallel
