#include "parallel/plan/search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/transformed.h"
#include "parallel/plan/shapes.h"

namespace cinch::parallel {
namespace {

using model::Recompute;

constexpr size_t kGroupingsShown = 3;
constexpr size_t kCandidatesShown = 5;
// In ordered events, or as much other work. Three to five seconds.
constexpr int64_t kEffort = 60'000'000;
// A trial is not worth its time unless it may gain this much.
constexpr double kLeastGain = 1.005;
// Ranks any layout that does not fit behind all that do.
constexpr double kOverflow = 1e30;
constexpr double kSlowest = 1e18;  // Of those that do.

Grouping grouping_of(const Layout& layout) {
  return {layout.replicas, layout.context, layout.expert, layout.shard_weights > 1, std::ranges::min(layout.tensor)};
}

// Bounds leave out how messages and collectives hold each other up, and so err alike within a style.
std::tuple<bool, bool, bool> style_of(const Layout& layout) {
  return {layout.pipeline() > 1, layout.ranks_per_replica() * layout.lockstep() > layout.pipeline(),
          layout.shard_weights > 1};
}

// A speed-up must be worth what it brings along: memory, messages, or a picture that is harder to read. All of it
// together costs less than 1.5%.
double complexity_penalty(const Layout& layout) {
  constexpr double kMost = 0.011;
  const double sum = 0.008 * std::log2(static_cast<double>(layout.micro_batch)) +
                     0.003 * std::abs(std::log2(static_cast<double>(layout.in_flight) / layout.pipeline())) +
                     0.002 * (layout.chunks - 1) + 0.002 * static_cast<int>(layout.spread()) +
                     (layout.defers_weights() ? 0.001 : 0) +
                     (layout.ranks_per_replica() * layout.lockstep() > 1 ? 0.004 : 0) +
                     (layout.context > 1 ? 0.002 : 0) + (layout.sequence ? 0.001 : 0);
  return 1 + kMost * sum / (kMost + sum) + (layout.shard_weights > 1 ? 0.004 : 0);
}

// Bounds flatter a layout of many stages, and such a one also takes long to work out.
double doubt_of(const Layout& layout) {
  const auto [least, most] = std::ranges::minmax(layout.tensor);
  return 1 + 0.015 * std::log2(layout.stages()) + (least < most ? 0.03 : 0);
}

// The leanest, or else the fastest, that the request allows.
Layout first_try(Layout layout, const Request& request, bool leanest) {
  if (leanest && !request.in_flight && layout.schedule != Schedule::GPipe) layout.in_flight = 1;
  layout.recompute = request.recompute;
  if (layout.recompute.empty()) layout.recompute = {leanest ? Recompute::Full : Recompute::None};
  layout.recompute.resize(layout.stages(), layout.recompute.front());
  return layout;
}

// On one pipeline rank, chunks that all recompute alike are no better than a single stage.
bool has_idle_chunks(const Layout& layout, const Request& request, const Workload& work) {
  return layout.pipeline() == 1 && layout.chunks > 1 &&
         std::ranges::min(layout.recompute) == std::ranges::max(layout.recompute) &&
         request.orders_for(layout, work.model.layers()).front().chunks == 1;
}

// By how much each pipeline rank is over its limit. Fills in what `found` says of memory.
std::vector<double> excess_bytes(const Arrangement& arrangement, const Timetable& timetable,
                                 const std::vector<double>& unseen, Candidate& found) {
  // The exact count is hardly ever under this share of the estimate.
  const double least = arrangement.layout.shard_weights > 1 ? 0.95 : 0.985;
  std::vector<double> excess;
  for (size_t rank = 0; rank < timetable.bytes.size(); ++rank) {
    const double bytes = unseen.empty() ? least * timetable.bytes[rank] : timetable.bytes[rank] + unseen[rank];
    excess.push_back(bytes - arrangement.cluster.memory[rank]);
    found.bytes = std::max(found.bytes, unseen.empty() ? timetable.bytes[rank] : bytes);
    found.fullness = std::max(found.fullness, bytes / arrangement.cluster.memory[rank]);
  }
  found.fits = found.fullness <= 1;
  return excess;
}

// The least that its timetable can take.
double least_score(const Arrangement& arrangement) {
  return std::ranges::max(arrangement.loads()) * arrangement.cluster.paced_micro_batches() *
         complexity_penalty(arrangement.layout);
}

}  // namespace

double score(const Candidate& candidate) {
  return candidate.fits ? candidate.seconds * complexity_penalty(candidate.layout) : kOverflow * candidate.fullness;
}

Search::Search(const Request& request, const Workload& work)
    : request_(request),
      work_(work),
      costs_(work),
      bounds_(request, costs_),
      shapes_by_kind_(request.shapes_for(work.machine, work.model, work.batch)) {
  queue_shapes();
}

double Search::Trial::likely() const {
  double ratio = 1;
  for (const Record* record : layout ? own_records : records) ratio = record->corrected(ratio);
  return std::max(least, bound * doubt * ratio);
}

void Search::Trial::has_reached(double score) const {
  constexpr double kWorst = 3;
  const double ratio = std::min(score / (bound * doubt), kWorst);
  for (const Records& some : {records, own_records}) {
    for (Record* record : some) *record = {std::min(record->least_ratio, ratio), record->count + 1};
  }
}

void Search::queue_shapes() {
  for (const std::vector<Layout>* shapes : {&request_.shapes, &std::as_const(shapes_by_kind_)}) {
    for (Layout layout; const Layout& shape : *shapes) {
      layout = shape;
      const int most = request_.may_shard_weights ? shape.replicas : shape.shard_weights;
      for (; layout.shard_weights <= most; ++layout.shard_weights) {
        if (shape.replicas % layout.shard_weights != 0) continue;
        const Records records{&style_records_[style_of(layout)], &grouping_records_[grouping_of(layout)],
                              &shape_records_.emplace_back()};
        const Trials orders = orders_of({&shape, layout.shard_weights, records}, false);
        if (orders.empty()) continue;
        // It stands for all its orders, until it is advanced.
        trials_.push_back(*std::ranges::min_element(orders, {}, &Trial::likely));
        trials_.back().least = std::ranges::min_element(orders, {}, &Trial::least)->least;
      }
    }
  }
}

// A shape with each schedule and each way to spread the vocabulary.
Search::Trials Search::orders_of(const Trial& trial, bool with_layouts) {
  Layout layout = *trial.shape;
  layout.shard_weights = trial.shard_weights;
  const Bounds::Outlook outlook = bounds_.outlook(layout);
  std::vector<Request::Order> orders = request_.orders_for(layout, work_.model.layers());
  const bool is_roomy = outlook.levels.size() == 1;
  if (!orders.empty() && (is_after_memory_ || (layout.pipeline() == 1 && is_roomy))) orders.resize(1);
  Trials trials;
  for (const Request::Order& order : orders) {
    layout.schedule = order.schedule;
    layout.chunks = order.chunks;
    layout.in_flight = order.schedule == Schedule::GPipe ? layout.micro_batches(work_.batch)
                                                         : request_.in_flight.value_or(layout.pipeline());
    for (const model::Spread spread : request_.spreads) {
      layout.vocab = spread;
      const Bounds::Prospect best = bounds_.prospect(outlook, layout, true);
      const Bounds::Prospect likely = bounds_.prospect(outlook, layout, false);
      const bool by_memory = best.fullness > 1 || is_after_memory_;
      Trial& one = trials.emplace_back(trial);
      one.least = one.bound = by_memory ? kOverflow * best.fullness : best.seconds * complexity_penalty(layout);
      one.doubt = by_memory
                      ? likely.fullness / best.fullness
                      : likely.seconds / best.seconds * std::pow(std::max(1.0, likely.fullness), 2) * doubt_of(layout);
      if (with_layouts) {
        one.layout = first_try(layout, request_, by_memory);
        std::ranges::transform(one.records, one.own_records.begin(), [&](const Record* record) {
          return &schedule_records_[{record, layout.schedule, layout.spreads_head()}];
        });
      }
      if (layout.pipeline() == 1) break;
    }
  }
  return trials;
}

// Among those that may win.
Search::Trials::iterator Search::most_promising(double to_beat) {
  effort_ += std::ssize(trials_) / 16;
  auto best = trials_.end();
  double least = INFINITY;
  for (auto trial = trials_.begin(); trial != trials_.end(); ++trial) {
    if (kLeastGain * trial->least >= to_beat || trial->least >= least || trial->likely() >= least) continue;
    least = trial->likely();
    best = trial;
  }
  return best;
}

Candidate* Search::next(double to_beat) {
  for (;;) {
    const double least = unseen_.empty() ? to_beat : std::min(to_beat, unseen_.begin()->first);
    const bool is_spent = effort_ > kEffort && !found_.empty();
    if (is_spent && least > kSlowest && !std::exchange(is_after_memory_, true)) {
      effort_ = kEffort / 2;
      trials_.clear();
      for (auto& [style, record] : style_records_) record = {};
      for (auto& [grouping, record] : grouping_records_) record = {};
      for (auto& [key, record] : schedule_records_) record = {};
      queue_shapes();
      continue;
    }
    const auto trial = is_spent ? trials_.end() : most_promising(least);
    const bool has_trial = trial != trials_.end();
    if (least < to_beat && (!has_trial || least < trial->likely())) {
      Candidate* candidate = unseen_.extract(unseen_.begin()).mapped();
      if (!is_likely_over(*candidate)) return candidate;
      continue;
    }
    if (!has_trial) return nullptr;
    advance(trial, least);
  }
}

void Search::advance(Trials::iterator place, double to_beat) {
  Trial trial = std::move(*place);
  trials_.erase(place);
  if (trial.layout) return attempt(std::move(trial), to_beat);
  std::ranges::move(orders_of(trial, true), std::back_inserter(trials_));
}

// Follows a trial through more recomputation and other limits in flight, for as long as it may win.
void Search::attempt(Trial trial, double to_beat) {
  Layout& layout = *trial.layout;
  std::optional<Arrangement> arrangement;
  double reached = INFINITY;
  int rounds = 0;
  for (bool goes_on = true; goes_on;) {
    if (!arrangement) {
      const int64_t layers = work_.model.layers();
      effort_ += 10 * layout.stages() * (layers + layout.stages()) + 3 * layers * layers +
                 (layout.spreads_head() ? 1000 * layout.pipeline() : 0);
      arrangement = arrange(layout, costs_);
    }
    arrangement->layout.in_flight = layout.in_flight;
    trial.least = std::max(trial.least, least_score(*arrangement));
    if (trial.least < kSlowest && kLeastGain * trial.least >= to_beat) {
      reached = std::min(reached, std::max(trial.least, trial.bound * trial.doubt));
      trials_.push_back(trial);
      break;
    }
    const Timetable timetable = make_timetable(*arrangement, work_, std::max(32, 4 * layout.in_flight));
    effort_ += std::ssize(timetable.events) * (16 + layout.pipeline()) / 16;
    Candidate found{arrangement->layout, timetable.seconds};
    std::vector<double> excess = excess_bytes(*arrangement, timetable, trial.unseen_bytes, found);
    // New cuts move layers to the ranks that had room. A growing margin keeps that from going on for long.
    for (size_t rank = 0; rank < excess.size() && !found.fits; ++rank)
      excess[rank] += 0.03 * std::max(0, rounds - 1) * arrangement->cluster.memory[rank];
    const bool was_uniform = std::ranges::min(layout.recompute) == std::ranges::max(layout.recompute);
    if (recompute_more(*arrangement, timetable, excess, layout)) {
      if (was_uniform) queue_uniform_recomputation(trial);
      arrangement.reset();
      ++rounds;
      continue;
    }
    reached = std::min(reached, score(found));
    if (has_idle_chunks(layout, request_, work_)) break;
    Candidate& kept = found_.emplace_back(found);
    unseen_.emplace(score(kept), &kept);
    origins_[&kept] = {trial, timetable.bytes};
    to_beat = std::min(to_beat, reached);
    const std::optional<int> in_flight = next_in_flight(layout, found.fits);
    if (!in_flight || (found.fits && found.seconds * kLeastGain > trial.fewer_in_flight)) break;
    layout.in_flight = *in_flight;
    if (found.fits) trial.fewer_in_flight = found.seconds;
    // Fewer micro-batches in flight are slower in proportion.
    trial.least = std::max(trial.least, least_score(*arrangement) * layout.pipeline() / layout.in_flight);
    goes_on = found.fits && rounds == 0;
    if (!goes_on) trials_.push_back(trial);
  }
  trial.has_reached(reached);
}

// In each pipeline rank that is over its limit, as far as that should take: first where it frees most for its time.
bool Search::recompute_more(const Arrangement& arrangement, const Timetable& timetable,
                            const std::vector<double>& excess, Layout& layout) {
  if (!request_.recompute.empty()) return false;
  const auto cost_at = [&](const Stage& stage, Recompute level) {
    const std::vector<CostCache::Entry>& entries = costs_.on(arrangement.cluster.kind_of(stage.pipeline_rank))
                                                       .entries(work_.placement(layout, stage.pipeline_rank, level));
    Cost cost;
    for (int64_t item = stage.positions.begin + 1; item <= stage.positions.end; ++item) cost += entries[item].cost;
    return cost;
  };
  const std::vector<Recompute> before = layout.recompute;
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline(); ++pipeline_rank) {
    for (double left = excess[pipeline_rank]; left > 0;) {
      std::optional<std::tuple<double, double, int>> best;  // Bytes per second, bytes, and the stage.
      for (size_t index = 0; index < arrangement.stages.size(); ++index) {
        const Stage& stage = arrangement.stages[index];
        const Recompute level = layout.recompute[stage.number];
        if (stage.kind != Stage::Kind::Layers || stage.pipeline_rank != pipeline_rank || level == Recompute::Full)
          continue;
        const Cost now = cost_at(stage, level);
        const Cost then = cost_at(stage, more_than(level));
        const double freed = (now.kept - then.kept) * timetable.most_in_flight[index];
        const double seconds = std::max(then.seconds[kBackward] - now.seconds[kBackward], 1e-12);
        best = std::max(best, std::optional(std::tuple(std::min(freed, left) / seconds, freed, stage.number)));
      }
      if (!best) break;
      const auto [rate, freed, number] = *best;
      layout.recompute[number] = more_than(layout.recompute[number]);
      left -= freed;
    }
  }
  return layout.recompute != before;
}

// Cuts for stages that recompute unequally may balance worse than if all did as much.
void Search::queue_uniform_recomputation(const Trial& trial) {
  const auto [least, most] = std::ranges::minmax(trial.layout->recompute);
  if (least == most) return;
  Trial uniform = trial;
  std::ranges::fill(uniform.layout->recompute, more_than(least));
  trials_.push_back(std::move(uniform));
}

// More micro-batches in flight cover longer waits. Fewer than the pipeline's ranks are the last way to fit.
std::optional<int> Search::next_in_flight(const Layout& layout, bool fits) const {
  const int depth = layout.pipeline();
  const int now = layout.in_flight;
  if (request_.in_flight || layout.schedule == Schedule::GPipe || depth == 1) return std::nullopt;
  const int micro_batches = layout.micro_batches(work_.batch);
  if (!fits) {
    const int fewer = std::min(now, micro_batches) * 3 / 4;
    return now <= depth && fewer > 0 && !is_after_memory_ ? std::optional(fewer) : std::nullopt;
  }
  const bool is_classic = layout.schedule == Schedule::OneFOneB && !layout.spreads_head();
  if (now < depth) return is_after_memory_ ? std::optional(std::min(depth, 2 * now)) : std::nullopt;
  if (now >= std::min(micro_batches, 6 * depth) || is_classic) return std::nullopt;
  return std::min(micro_batches, now + (now < 2 * depth ? (depth + 1) / 2 : depth));
}

void Search::retry(const Candidate& candidate, const std::vector<double>& bytes) {
  const std::vector<double>& estimate = origins_.at(&candidate).second;
  std::vector<double> unseen = bytes;
  for (size_t rank = 0; rank < bytes.size(); ++rank) unseen[rank] += 1 - estimate[rank];
  shortfalls_[candidate.layout.shard_weights > 1].insert(std::ranges::max(bytes) / std::ranges::max(estimate));
  attempt_again(candidate, std::move(unseen));
}

void Search::attempt_again(const Candidate& candidate, std::vector<double> unseen_bytes) {
  Trial trial = origins_.at(&candidate).first;
  trial.unseen_bytes = std::move(unseen_bytes);
  trial.fewer_in_flight = 0;
  attempt(std::move(trial), INFINITY);
}

// Where the estimates of memory keep falling short, it expects as much of the next, and tries that again at once.
bool Search::is_likely_over(Candidate& candidate) {
  constexpr size_t kPatience = 3;
  const auto& [trial, estimate] = origins_.at(&candidate);
  const bool is_sharded = candidate.layout.shard_weights > 1;
  const std::multiset<double>& shortfalls = shortfalls_[is_sharded];
  if (shortfalls.size() < kPatience || !trial.unseen_bytes.empty() || !candidate.fits) return false;
  const double shortfall = *std::next(shortfalls.begin(), std::ssize(shortfalls) / 2);
  if (candidate.fullness * shortfall <= 1 || (candidate.layout.pipeline() == 1 && !is_sharded)) return false;
  candidate.fits = false;
  candidate.fullness *= shortfall;
  attempt_again(candidate, transformed(estimate, [&](double bytes) { return bytes * (shortfall - 1); }));
  return true;
}

// The best of each of the best groupings, and then other schedules.
std::vector<Candidate> Search::rivals_of(const Candidate& winner) {
  for (effort_ = 0; effort_ < kEffort / 32;) {
    std::set<const Record*> groupings;
    for (const auto& [found, origin] : origins_) groupings.insert(origin.first.records[1]);
    std::erase_if(trials_, [&](const Trial& trial) { return groupings.contains(trial.records[1]); });
    const auto trial = most_promising(INFINITY);
    if (groupings.size() >= kGroupingsShown || trial == trials_.end()) break;
    advance(trial, INFINITY);
  }
  std::vector<const Candidate*> ranked = transformed(found_, [](const Candidate& found) { return &found; });
  std::ranges::stable_sort(ranked, {}, [](const Candidate* found) { return score(*found); });
  std::vector chosen{winner};
  for (const size_t count : {kGroupingsShown, kCandidatesShown}) {
    for (const Candidate* found : ranked) {
      const Layout& layout = found->layout;
      const auto is_like = [&](const Candidate& other) {
        return grouping_of(other.layout) == grouping_of(layout) &&
               (count == kGroupingsShown ||
                (other.layout.schedule == layout.schedule && other.layout.vocab == layout.vocab));
      };
      if (chosen.size() < count && std::ranges::none_of(chosen, is_like)) chosen.push_back(*found);
    }
  }
  return {chosen.begin() + 1, chosen.end()};
}

}  // namespace cinch::parallel
