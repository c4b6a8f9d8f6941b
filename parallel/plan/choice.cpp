#include "parallel/plan/choice.h"

#include <algorithm>

#include "parallel/plan/program.h"

namespace cinch::parallel {
namespace {

// Per rank. The optimizer packs each state of neighbours that keep the same ones, and aligns each such stretch.
std::vector<int64_t> state_bytes(const Plan& plan) {
  struct Stretch {
    Range values;
    int64_t copies = 0;

    int64_t bytes() const { return copies * round_up(values.size() * device::kF32Bytes, device::kAlignment); }
  };
  std::vector<int64_t> bytes(plan.layout.ranks());
  std::vector<Stretch> latest(bytes.size());
  for (const Block& block : plan.blocks) {
    const int64_t copies = plan.optimizer_copies - (block.matrix >= 0 ? 1 : 0);
    const bool alone = plan.layout.shard_optimizer || block.contributors < 0;
    for (const int rank : alone ? distributed::Group{block.owner} : plan.groups.all()[block.contributors]) {
      const Range extent = plan.extent_of(rank, block);
      if (latest[rank].values.end == extent.begin && latest[rank].copies == copies) {
        latest[rank].values.end = extent.end;
      } else {
        bytes[rank] += std::exchange(latest[rank], {extent, copies}).bytes();
      }
    }
  }
  for (size_t rank = 0; rank < bytes.size(); ++rank) bytes[rank] += latest[rank].bytes();
  return bytes;
}

}  // namespace

Choice choose_plan(const Request& request, const Workload& work) {
  constexpr int kMostRounds = 6;
  const auto limit = static_cast<double>(work.machine.memory);
  Workload assumed = work;
  for (int round = 1;; ++round) {
    std::vector<Candidate> candidates = search(request, assumed);
    Choice choice{make_plan(work, candidates.front().layout), std::move(candidates)};
    Candidate& best = choice.candidates.front();
    const bool may_shrink = best.fits && round < kMostRounds;
    for (Candidate& candidate : choice.candidates) candidate.fits = candidate.bytes <= limit;
    best.seconds = choice.plan.simulation.seconds;
    best.bubble = choice.plan.simulation.bubble;
    // The estimate leaves out padding, gaps and tables, which only a close call needs to count.
    if (best.bytes < limit / 4) return choice;
    const std::vector<int64_t> bytes = rank_bytes(choice.plan);
    const auto exact = static_cast<double>(std::ranges::max(bytes));
    assumed.machine.memory = static_cast<int64_t>(std::min(best.bytes * 0.995, best.bytes * limit / exact));
    best.bytes = exact;
    best.fits = exact <= limit;
    if (best.fits || !may_shrink) return choice;
  }
}

void add_data_parallel(const Request& request, Choice& choice) {
  std::vector<Candidate>& candidates = choice.candidates;
  if (std::ranges::any_of(candidates, &Candidate::is_data_parallel)) return;
  const Request plain = request.data_parallel(choice.plan.model, choice.plan.batch);
  if (!plain.shapes.empty()) candidates.push_back(search(plain, choice.plan).front());
}

std::vector<int64_t> rank_bytes(const Plan& plan) {
  // A single stage repeats itself from micro-batch to micro-batch, so a short step has the same arena.
  constexpr int kFew = 2;
  std::optional<Plan> brief;
  if (plan.stages.size() == 1 && plan.micro_batches() > 4 * kFew && plan.layout.schedule == Schedule::OneFOneB &&
      plan.layout.in_flight == 1) {
    Workload work = plan;
    work.batch.sequences = kFew * plan.layout.micro_batch * plan.layout.replicas;
    brief = make_plan(work, plan.layout);
  }
  std::vector<int64_t> bytes = state_bytes(plan);
  std::vector<bool> iterates(bytes.size());
  for (const HiddenMatrix& matrix : plan.matrices) iterates[matrix.worker] = true;
  const auto period = static_cast<int>(plan.local_shards.size());
  for (int first = 0; first < period; ++first) {
    RankPlan own = make_rank_plan(brief ? *brief : plan, first);
    for (const Region region : {kTokens, kTargets, kPositions, kLosses}) {
      if (brief) own.region_sizes[region] = own.region_sizes[region] / kFew * plan.micro_batches();
    }
    for (int rank = first; rank < std::ssize(bytes); rank += period) {
      own.region_sizes[kArena] =
          std::max(own.pass_arena_size(), iterates[rank] ? muon_program(plan, rank).arena_size : 0);
      bytes[rank] += own.bytes();
    }
  }
  return bytes;
}

}  // namespace cinch::parallel
