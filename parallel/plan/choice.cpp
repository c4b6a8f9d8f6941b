#include "parallel/plan/choice.h"

#include <algorithm>
#include <span>

#include "parallel/plan/allowance.h"
#include "parallel/plan/program.h"

namespace cinch::parallel {
namespace {

Plan simulated(const Workload& work, Candidate& candidate) {
  Plan plan = make_plan(work, candidate.layout);
  plan.simulation = simulate(plan);
  candidate.seconds = plan.simulation.seconds;
  candidate.bubble = plan.simulation.bubble;
  candidate.is_simulated = true;
  return plan;
}

// The simulator decides among those that the search's estimates cannot tell apart.
Choice best_of(std::vector<Candidate> candidates, const Workload& work) {
  constexpr double kEstimateError = 1.1;
  const double limit = candidates.front().fits ? kEstimateError * score(candidates.front()) : 0;
  Plan plan = simulated(work, candidates.front());
  for (size_t index = 1; index < candidates.size(); ++index) {
    if (score(candidates[index]) > limit) continue;
    Plan rival = simulated(work, candidates[index]);
    if (score(candidates[index]) >= score(candidates.front())) continue;
    plan = std::move(rival);
    std::swap(candidates.front(), candidates[index]);
  }
  return {std::move(plan), std::move(candidates)};
}

}  // namespace

Choice choose_plan(const Request& request, const Workload& work) {
  constexpr int kMostRounds = 6;
  Workload assumed = work;
  for (int round = 1;; ++round) {
    Choice choice = best_of(search(request, assumed), work);
    Candidate& best = choice.candidates.front();
    const auto limit = static_cast<double>(room_for_tensors(choice.plan));
    const bool may_shrink = best.fits && round < kMostRounds;
    for (Candidate& candidate : choice.candidates) candidate.fits = candidate.bytes <= limit;
    // The estimate leaves out padding, gaps and tables, which only a close call needs to count.
    if (best.bytes < limit / 4) return choice;
    const std::vector<int64_t> bytes = rank_bytes(choice.plan);
    const auto exact = static_cast<double>(std::ranges::max(bytes));
    // Not all at once, as a smaller micro-batch may also leave more room.
    assumed.machine.memory = static_cast<int64_t>(best.bytes * std::clamp(limit / exact, 0.5, 0.995));
    best.bytes = exact;
    best.fits = exact <= limit;
    if (best.fits || !may_shrink) return choice;
  }
}

void complete_rivals(const Request& request, Choice& choice) {
  std::vector<Candidate>& candidates = choice.candidates;
  if (std::ranges::none_of(candidates, &Candidate::is_data_parallel)) {
    const Request plain = request.data_parallel(choice.plan.model, choice.plan.batch);
    if (!plain.shapes.empty()) candidates.push_back(search(plain, choice.plan).front());
  }
  for (Candidate& rival : std::span(candidates).subspan(1)) {
    if (!rival.is_simulated) simulated(choice.plan, rival);
  }
  std::ranges::stable_sort(candidates.begin() + 1, candidates.end(), {},
                           [](const Candidate& one) { return std::pair(!one.fits, one.seconds); });
}

std::vector<int64_t> rank_bytes(const Plan& plan) {
  // A single stage repeats itself from micro-batch to micro-batch, so a short step has the same arena.
  constexpr int kFew = 3;
  std::optional<Plan> brief;
  if (plan.stages.size() == 1 && plan.micro_batches() > 4 * kFew && plan.layout.schedule == Schedule::OneFOneB &&
      plan.layout.in_flight == 1 && plan.layout.shard_weights == 1) {
    Workload work = plan;
    work.batch.sequences = kFew * plan.layout.micro_batch * plan.layout.replicas;
    brief = make_plan(work, plan.layout);
  }
  std::vector<int64_t> bytes(plan.layout.ranks());
  for (int rank = 0; rank < std::ssize(bytes); ++rank) {
    if (plan.first_like(rank) != rank) {
      bytes[rank] = bytes[plan.first_like(rank)];
      continue;
    }
    RankPlan own = make_rank_plan(brief ? *brief : plan, rank);
    for (const Region region : {kTokens, kTargets, kPositions, kLosses}) {
      if (brief) own.region_sizes[region] = own.region_sizes[region] / kFew * plan.micro_batches();
    }
    bytes[rank] = own.bytes();
  }
  return bytes;
}

}  // namespace cinch::parallel
