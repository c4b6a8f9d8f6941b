#include "parallel/plan/search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "parallel/plan/recomputation.h"
#include "parallel/plan/shapes.h"

namespace cinch::parallel {
namespace {

using model::Recompute;

constexpr int64_t kPricing = 400;  // For each of CostCache::priced().

// Of the estimate of memory. Activations that are freed out of order leave gaps.
double usual_shortfall(const Layout& layout) { return layout.pipeline() > 1 ? 0.03 : 0; }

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

}  // namespace

Layout Search::Shape::layout() const {
  Layout layout = *base;
  layout.shard_weights = shard_weights;
  return layout;
}

Belief Search::Trial::belief(Regression::Ratio ratio) const {
  return Regression::sum(shape->traits, ratio) + Regression::sum(start.traits, ratio);
}

void Search::Trial::observe(Regression::Ratio ratio, double logarithm) const {
  Regression::observe(shape->traits, start.traits, ratio, logarithm);
}

// The share by which its estimate of memory is expected to fall short. A pipeline's new cuts leave new gaps.
double Search::Trial::shortfall() const {
  const bool is_known = !unseen_bytes.empty() && (rounds == 0 || layout.pipeline() == 1);
  return is_known ? 0 : std::max(0.0, usual_shortfall(layout) + belief(Regression::kMemory).mean);
}

Search::Search(const Request& request, const Workload& work)
    : request_(request),
      work_(work),
      costs_(work),
      bounds_(request, costs_),
      regression_(work),
      shapes_by_kind_(request.shapes_for(work.machine, work.model, work.batch)) {
  queue_shapes(false);
  priced_ = costs_.priced();
  allowed_ = std::max(kEffort - static_cast<double>(std::exchange(effort_, 0) + kPricing * priced_), kEffort / 2);
}

// The share of its effort.
double Search::spent() const {
  return static_cast<double>(effort_ + kPricing * (costs_.priced() - priced_)) / allowed_;
}

void Search::queue_shapes(bool for_memory) {
  constexpr double kUnseen = 0.13;  // The deviation of what the traits of its starts make of its time, or memory.
  const auto first = std::ssize(shapes_);
  for (const std::vector<Layout>* bases : {&request_.shapes, &std::as_const(shapes_by_kind_)}) {
    for (const Layout& base : *bases) {
      const int most = request_.may_shard_weights ? base.replicas : base.shard_weights;
      for (int shards = base.shard_weights; shards <= most; ++shards) {
        if (base.replicas % shards != 0) continue;
        Shape shape{&base, shards, for_memory, std::ssize(shapes_)};
        for (const Start& start : starts_of(shape, false)) {
          shape.least = std::min(shape.least, start.least);
          for (const Mood mood : {kSober, kHopeful}) {
            const double luck = -kUnseen * kOptimism.at(mood);
            shape.hopes.at(mood) = std::min(shape.hopes.at(mood), start.expected + luck + start.price_of_fitting(luck));
          }
        }
        if (shape.least == INFINITY) continue;
        shape.traits = regression_.shape_traits(shape.layout(), for_memory);
        shapes_.push_back(shape);
      }
    }
  }
  std::ranges::stable_sort(shapes_.begin() + first, shapes_.end(), {}, &Shape::least);
}

// With each schedule and each way to spread the vocabulary; `in_detail`, also with each limit in flight, and with
// traits.
std::vector<Search::Start> Search::starts_of(const Shape& shape, bool in_detail) {
  Layout layout = shape.layout();
  const Bounds::Outlook outlook = bounds_.outlook(layout, in_detail && layout.pipeline() > 1 ? 3 : 1);
  std::vector<Request::Order> orders = request_.orders_for(layout, work_.model.layers());
  const bool is_roomy = outlook.levels.size() == 1 && !shape.for_memory;
  if (!orders.empty() && (shape.for_memory || (layout.pipeline() == 1 && is_roomy))) orders.resize(1);
  std::vector<Start> starts;
  for (const Request::Order& order : orders) {
    layout.schedule = order.schedule;
    layout.chunks = order.chunks;
    for (const model::Spread spread : request_.spreads) {
      layout.vocab = spread;
      std::vector<int> limits = limits_in_flight(layout, is_roomy);
      if (shape.for_memory || !in_detail) limits = {shape.for_memory ? std::ranges::min(limits) : limits.front()};
      for (const int limit : limits) {
        layout.in_flight = limit;
        const std::optional<int> given = in_detail ? limit : request_.in_flight;
        const Bounds::Prospect bound = bounds_.bound(outlook, layout, given);
        if (bound.fullness > 1 && !shape.for_memory) continue;
        const auto [fast, lean] = bounds_.guess(outlook, layout, given);
        starts.push_back(shape.for_memory ? Start{order, spread, limit, log_of(kOverflow * bound.fullness),
                                                  log_of(kOverflow), log_of(lean.fullness)}
                                          : Start{order, spread, limit, log_score(layout, bound.seconds),
                                                  log_score(layout, fast.seconds), log_of(fast.fullness),
                                                  log_of(lean.seconds) - log_of(fast.seconds), log_of(lean.fullness)});
        if (in_detail) starts.back().traits = regression_.order_traits(layout, shape.for_memory, shape.number);
      }
      if (layout.pipeline() == 1) break;
    }
  }
  effort_ += 2000 + std::ssize(starts) * (in_detail ? 800 : 400);
  return starts;
}

// The usual one first. More micro-batches in flight cover longer waits, and fewer are the last way to fit.
std::vector<int> Search::limits_in_flight(const Layout& layout, bool is_roomy) const {
  const int depth = layout.pipeline();
  const int micro_batches = layout.micro_batches(work_.batch);
  if (layout.schedule == Schedule::GPipe) return {micro_batches};
  std::vector limits{request_.in_flight.value_or(depth)};
  if (request_.in_flight || depth == 1) return limits;
  // Whoever asks for 1F1B, or sets the rule for the cuts, expects the textbook's.
  const bool is_classic = layout.schedule == Schedule::OneFOneB && !layout.spreads_head() &&
                          (request_.orders.size() == 1 || layout.partition != Layout::Partition::Time);
  // Each later pipeline rank may have one fewer, so this much frees them all.
  const int most = micro_batches + depth - 1;
  for (int now = depth; now < std::min(most, 6 * depth) && !is_classic; limits.push_back(now))
    now = std::min(most, now + (now < 2 * depth ? (depth + 1) / 2 : depth));
  for (int now = std::min(depth, micro_batches) * 3 / 4; now > 0 && !is_roomy; now = now * 3 / 4) limits.push_back(now);
  return limits;
}

Candidate* Search::next() {
  // Even a bound may be this much too high. The first few simulations settle such close calls.
  const double margin = simulations_ < 6 && has_fit() ? 0.015 : 0;
  const double to_beat = best_ != nullptr ? log_of(score(*best_)) + margin : INFINITY;
  while (best_ == nullptr || spent() < (has_fit() ? 1 : 1.2)) {
    const Pick start = next_start(to_beat);
    const Pick trial = next_trial(to_beat, start);
    const bool is_stuck =
        start.shape == nullptr && (trial.shape == nullptr || is_overflow(trial.hope) || spent() > 0.6);
    if (is_stuck && !has_fit() && !std::exchange(is_after_memory_, true)) {
      std::erase_if(trials_, [](const Trial& one) { return one.candidate == nullptr; });
      queue_shapes(true);
    } else if (trial.shape != nullptr) {
      given_ = take(trial);
      if (!given_.bytes.empty()) {
        if (is_repeat(given_)) continue;
        estimate_ = *given_.candidate;
        return given_.candidate;
      }
      const int64_t before = effort_;
      attempt(given_, to_beat);
      efforts_.at(given_.step()) += effort_ - before;
    } else if (start.shape != nullptr) {
      begin(start, to_beat);
    } else {
      break;
    }
  }
  return nullptr;
}

// Many limits in flight give the same timetable. Only a small search takes the time to find the simplest of those.
bool Search::is_repeat(const Trial& trial) {
  const Candidate& candidate = *trial.candidate;
  const auto [known, is_new] =
      given_scores_.try_emplace({trial.shape->number, candidate.seconds, candidate.fullness}, INFINITY);
  if (!is_new && (known->second <= score(candidate) || spent() > kSmall)) return true;
  known->second = score(candidate);
  return false;
}

Search::Trial Search::take(const Pick& trial) {
  std::swap(trials_[trial.index], trials_.back());
  Trial taken = std::move(trials_.back());
  trials_.pop_back();
  return taken;
}

// With the least recomputation that the request allows, or for memory with the most.
void Search::begin(const Pick& start, double to_beat) {
  std::vector<Start>& starts = start.shape->starts;
  Trial trial{start.shape, starts[start.index], start.shape->layout()};
  starts.erase(starts.begin() + static_cast<ptrdiff_t>(start.index));
  Layout& layout = trial.layout;
  layout.schedule = trial.start.order.schedule;
  layout.chunks = trial.start.order.chunks;
  layout.vocab = trial.start.vocab;
  layout.in_flight = trial.start.in_flight;
  layout.recompute = request_.recompute;
  if (layout.recompute.empty()) layout.recompute = {start.shape->for_memory ? Recompute::Full : Recompute::None};
  layout.recompute.resize(layout.stages(), layout.recompute.front());
  ++starts_;
  const int64_t before = effort_;
  const std::optional<Candidate> found = attempt(trial, to_beat);
  efforts_[kStart] += effort_ - before;
  if (found) {
    trial.observe(Regression::kTimetable, log_score(layout, found->seconds) - trial.start.expected);
    trial.observe(Regression::kFullness, log_of(found->fullness) - trial.start.fullness);
    return;
  }
  // Its cuts are too uneven, and would be with more micro-batches in flight.
  const double least = trials_.back().start.least;
  for (Start& other : starts) {
    if (other.order == trial.start.order && other.vocab == layout.vocab && other.in_flight > layout.in_flight)
      other.least = std::max(other.least, least);
  }
  if (least - trial.start.expected > trial.belief(Regression::kTimetable).mean)
    trial.observe(Regression::kTimetable, least - trial.start.expected);
}

// Makes its timetable, and queues what follows from that. If its cuts rule it out, it goes back to the end of the line.
std::optional<Candidate> Search::attempt(Trial trial, double to_beat) {
  const Layout& layout = trial.layout;
  const int64_t layers = work_.model.layers();
  effort_ +=
      300 * layers * layout.stages() + 50 * layers * layers + (layout.spreads_head() ? 20'000 * layout.pipeline() : 0);
  const Arrangement arrangement = arrange(layout, costs_);
  const double least =
      log_score(layout, std::ranges::max(arrangement.loads()) * arrangement.cluster.paced_micro_batches());
  trial.start.least = trial.shape->for_memory ? least : std::max(trial.start.least, least);
  if (trial.start.least >= to_beat - kLeastGain) {
    trials_.push_back(std::move(trial));
    return std::nullopt;
  }
  const Timetable timetable =
      make_timetable(arrangement, work_, trial.is_whole ? INT32_MAX : std::max(32, 4 * layout.in_flight));
  effort_ += 80 * std::ssize(timetable.events);
  Candidate found{arrangement.layout, timetable.seconds};
  const std::vector<double> excess = excess_bytes(arrangement, timetable, trial.unseen_bytes, found);
  if (trial.candidate != nullptr) *trial.candidate = found;
  const bool may_recompute = found.fullness + trial.shortfall() > 1 && request_.recompute.empty() &&
                             queue_recomputation(trial, arrangement, timetable, excess);
  if ((may_recompute && !found.fits) || has_idle_chunks(layout, request_, work_)) return found;
  if (trial.candidate == nullptr) trial.candidate = &found_.emplace_back(found);
  trial.start.expected = log_of(score(found));
  trial.is_whole = true;
  if (timetable.is_whole) trial.bytes = timetable.bytes;
  trials_.push_back(std::move(trial));
  return found;
}

// Returns whether there is any more to be had.
bool Search::queue_recomputation(const Trial& trial, const Arrangement& arrangement, const Timetable& timetable,
                                 std::vector<double> excess) {
  const Layout& layout = trial.layout;
  // New cuts move layers to the ranks that had room. A growing margin keeps that from going on for long.
  const double margin = trial.shortfall() + 0.03 * std::max(0, trial.rounds - 1);
  for (size_t rank = 0; rank < excess.size(); ++rank) excess[rank] += margin * arrangement.cluster.memory[rank];
  const std::vector<Recomputation> options = more_recomputation(arrangement, timetable, excess, costs_);
  for (const auto& [levels, slowdown, fullness] : options) {
    if (!queued_.emplace(trial.shape->number, layout.schedule, layout.vocab, layout.in_flight, levels).second) continue;
    Trial& more = trials_.emplace_back(
        Trial{trial.shape, trial.start, layout, trial.rounds + 1, trial.is_whole, trial.unseen_bytes});
    more.layout.recompute = levels;
    more.start.expected =
        log_score(layout, timetable.seconds * slowdown) + kOverfullPower * std::log(std::max(1.0, fullness - margin));
  }
  return !options.empty();
}

void Search::corrected(const std::vector<double>& bytes, int64_t effort) {
  const int64_t before = std::exchange(effort_, effort_ + effort);
  const Candidate& candidate = *given_.candidate;
  ++simulations_;
  if (best_ == nullptr || score(candidate) < score(*best_)) {
    best_ = &candidate;
    best_shape_ = given_.shape;
  }
  given_.observe(Regression::kSimulation, log_of(candidate.seconds) - log_of(estimate_.seconds));
  if (!bytes.empty() && given_.unseen_bytes.empty())
    given_.observe(Regression::kMemory,
                   log_of(candidate.fullness / estimate_.fullness) - usual_shortfall(candidate.layout));
  if (estimate_.fits && !candidate.fits) {
    Trial again{given_.shape, given_.start, given_.layout, 0, true, bytes};
    for (size_t rank = 0; rank < bytes.size(); ++rank) again.unseen_bytes[rank] += 1 - given_.bytes[rank];
    attempt(std::move(again), INFINITY);
  }
  efforts_[kCheck] += effort_ - before;
}

}  // namespace cinch::parallel
