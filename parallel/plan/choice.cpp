#include "parallel/plan/choice.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>

#include "model/layers/context.h"
#include "parallel/plan/allowance.h"
#include "parallel/plan/program.h"
#include "parallel/plan/search.h"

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

// In nanoseconds, as fitted to timings: of making and simulating a plan, and of counting its memory.
std::pair<int64_t, int64_t> efforts_of(const Plan& plan) {
  const Layout& layout = plan.layout;
  const int64_t layers = plan.model.layers();
  const int64_t degree = std::ranges::max(layout.tensor);
  const int64_t pass = 1400 + (layout.shard_weights > 1 ? 1400 : 0) + (degree > 1 ? 1700 : 0);
  const int64_t walk = pass * layers * plan.micro_batches() + 1400 * std::ssize(plan.timetable.events);
  const int64_t units = layers * degree * (25'000 + 4000 * plan.model.experts / layout.expert);
  return {walk + units + layers * (40'000 + 4000 * plan.model.experts) + 400 * int64_t{layout.ranks()},
          3 * (walk + units) / 2};
}

// The exact bytes take the estimate's place. Returns the most on each pipeline rank, with what the libraries take of
// the room that the search had assumed.
std::vector<double> count_memory(const Choice& choice, const std::vector<int64_t>& rooms, Candidate& candidate) {
  const Plan& plan = choice.plan;
  std::vector<double> most(plan.layout.pipeline());
  candidate.bytes = static_cast<double>(std::ranges::max(choice.rank_bytes));
  candidate.fullness = 0;
  for (int rank = 0; rank < std::ssize(rooms); ++rank) {
    const int pipeline_rank = plan.layout.pipeline_rank_at(plan.rank_in_replica(rank));
    const auto exact = static_cast<double>(choice.rank_bytes[rank]);
    const auto room = static_cast<double>(rooms[rank]);
    candidate.fullness = std::max(candidate.fullness, exact / room);
    most[pipeline_rank] = std::max(most[pipeline_rank], exact + plan.cluster.memory[pipeline_rank] - room);
  }
  candidate.fits = candidate.fullness <= 1;
  return most;
}

}  // namespace

Choice choose_plan(const Request& request, const Workload& work) {
  Search search(request, work);
  std::optional<Choice> best;
  while (Candidate* candidate = search.next()) {
    const double to_beat = best ? score(best->candidates.front()) : INFINITY;
    Choice choice{simulated(work, *candidate)};
    const auto [to_simulate, to_count] = efforts_of(choice.plan);
    // The estimate leaves out padding, gaps and tables, which only a close call needs to count.
    const std::vector<int64_t> rooms = room_for_tensors(choice.plan);
    const bool is_close = 4 * candidate->bytes > static_cast<double>(std::ranges::min(rooms));
    std::vector<double> bytes;
    if (is_close && (!candidate->fits || score(*candidate) < to_beat)) {
      choice.rank_bytes = rank_bytes(choice.plan);
      bytes = count_memory(choice, rooms, *candidate);
    }
    search.corrected(bytes, to_simulate + (bytes.empty() ? 0 : to_count));
    choice.candidates = {*candidate};
    if (score(*candidate) < to_beat) best = std::move(choice);
  }
  ensure(best.has_value(), "a request has a layout");
  std::ranges::move(search.rivals(), std::back_inserter(best->candidates));
  return std::move(*best);
}

void complete_rivals(const Request& request, Choice& choice) {
  std::vector<Candidate>& candidates = choice.candidates;
  if (std::ranges::none_of(candidates, &Candidate::is_data_parallel)) {
    const Request plain = request.data_parallel(choice.plan.model, choice.plan.batch);
    if (!plain.shapes.empty()) candidates.push_back(*Search(plain, choice.plan).next());
  }
  for (Candidate& rival : std::span(candidates).subspan(1)) {
    if (!rival.is_simulated) simulated(choice.plan, rival);
  }
  std::ranges::stable_sort(candidates.begin() + 1, candidates.end(), {},
                           [](const Candidate& one) { return std::pair(!one.fits, one.seconds); });
}

// A long step takes long to map, so it begins with a short one. Ranks that are alike in that are alike in the long one,
// and a single pipeline rank has the same arena in both, as it repeats itself from micro-batch to micro-batch.
std::vector<int64_t> rank_bytes(const Plan& plan) {
  constexpr int kFew = 3;
  const Layout& layout = plan.layout;
  const bool repeats =
      layout.pipeline() == 1 && !layout.defers_weights() && layout.in_flight == 1 && layout.shard_weights == 1;
  std::optional<Plan> brief;
  if (plan.micro_batches() > 4 * kFew && (repeats || layout.ranks_per_replica() > layout.pipeline())) {
    Workload work = plan;
    work.batch.sequences = kFew * layout.micro_batch * layout.data_replicas();
    brief = make_plan(work, layout);
  }
  std::map<std::tuple<int, size_t, std::vector<int64_t>, std::vector<int64_t>>, int64_t> known;
  std::map<std::tuple<int, int64_t, int64_t>, int> firsts;  // By what they hold, and the sizes of their chunks.
  std::vector<int64_t> bytes(layout.ranks());
  for (int rank = 0; rank < std::ssize(bytes); ++rank) {
    const auto [early, late] = model::context_chunks(plan.batch.sequence, layout.context, plan.context_rank_of(rank));
    const int first = firsts.try_emplace({plan.first_like(rank), early.size(), late.size()}, rank).first->second;
    if (first != rank) {
      bytes[rank] = bytes[first];
      continue;
    }
    RankPlan own = make_rank_plan(brief ? *brief : plan, rank);
    for (const Region region : {kTokens, kTargets, kPositions, kLosses}) {
      if (brief) own.region_sizes[region] = own.region_sizes[region] / brief->micro_batches() * plan.micro_batches();
    }
    int64_t& alike = known[{layout.pipeline_rank_at(plan.rank_in_replica(rank)), own.train.actions.size(),
                            own.train.buffer_sizes, own.region_sizes}];
    if (alike == 0) alike = brief && !repeats ? make_rank_plan(plan, rank).bytes() : own.bytes();
    bytes[rank] = alike;
  }
  return bytes;
}

}  // namespace cinch::parallel
